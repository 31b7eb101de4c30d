"""`perdure eval`, run in this process and in an empty folder."""

import re
import sys
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from perdure.cli import main
from perdure.client import SyncClient
from tests.evals.results import Run


@dataclass
class Ended:
    out: str
    err: str

    @cached_property
    def run(self):
        return Run(re.search(r"^Saved to (.*)", self.out, re.MULTILINE)[1])


class Project:
    def __init__(self, capfd, monkeypatch):
        self._capfd, self._monkeypatch = capfd, monkeypatch

    def use(self, daemon):
        self._monkeypatch.setenv("PERDURE_SERVER", daemon.address)
        self._monkeypatch.setenv("PERDURE_TOKEN", daemon.token)

    def write(self, name, text):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def write_eval(self, id, body, options=""):
        body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
        head = f"import re\nfrom perdure.evals import *\n@define_eval({options})\nasync def it(t):"
        self.write(f"evals/{id}.eval.py", f"{head}\n{body}\n")

    def eval(self, *arguments, status=0):
        self._capfd.readouterr()
        with pytest.raises(SystemExit) as exit:
            main(["eval", *map(str, arguments)])
        ended = Ended(*self._capfd.readouterr())
        assert exit.value.code == status, ended.out + ended.err
        return ended

    def refusal(self, *arguments, status=1):
        """The one line with which a command fails."""
        [line] = self.eval(*arguments, status=status).err.splitlines()
        return line


@pytest.fixture
def project(tmp_path, capfd, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")
    return Project(capfd, monkeypatch)


@pytest.fixture
def person(shop, project):
    """Someone at the shop, whose daemon the project's evals use."""
    project.use(shop.daemon)
    with SyncClient(shop.daemon.address, shop.daemon.token) as client:
        yield client
