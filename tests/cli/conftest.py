"""Ways to run the command: in this process, which is quick, and on a pseudo-terminal."""

import json
import subprocess
from dataclasses import dataclass

import pexpect
import pytest

from perdure.cli import main
from perdure.client import SyncClient
from tests.support.daemon import PERDURE, WAIT_TIMEOUT_S


@dataclass
class Ended:
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def offline_perdure(capsys, monkeypatch):
    """Run a command, and check its exit status. A failure must be one line."""
    monkeypatch.setenv("GRPC_VERBOSITY", "NONE")

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as exit:
            main(list(map(str, arguments)))
        ended = Ended(exit.value.code, *capsys.readouterr())
        assert ended.status == status, ended
        assert status in (0, 130) or (ended.err.startswith("perdure: ") and ended.err.count("\n") == 1), ended
        return ended

    return run


@pytest.fixture
def perdure(shop, offline_perdure, monkeypatch):
    """The same, with the shop's daemon in the environment."""
    monkeypatch.setenv("PERDURE_SERVER", shop.daemon.address)
    monkeypatch.setenv("PERDURE_TOKEN", shop.daemon.token)
    return offline_perdure


@pytest.fixture
def elsewhere(shop):
    """Another frontend."""
    with SyncClient(shop.daemon.address, shop.daemon.token) as client:
        yield client


@pytest.fixture
def spawn(shop):
    """Start a command with pipes."""
    started = []

    def start(*arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([*PERDURE, *arguments], env=shop.daemon.env, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


class Terminal(pexpect.spawn):
    shown = ""

    def read_nonblocking(self, size=1, timeout=-1):
        text = super().read_nonblocking(size, timeout)
        self.shown += text
        return text

    def sees(self, *texts):
        for text in texts:
            self.expect_exact(text)

    def enter(self, line):
        self.send(line + "\r")

    def ends(self):
        self.expect(pexpect.EOF)
        assert "Traceback" not in self.shown, self.shown
        return self.wait()


@pytest.fixture
def terminal(shop, tmp_path):
    """Start a command on a pseudo-terminal."""
    started = []
    settings = {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "NO_COLOR": "1"}
    settings |= {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}

    def start(*arguments, **env):
        options = {"encoding": "utf-8", "timeout": WAIT_TIMEOUT_S / 2, "dimensions": (50, 160)}
        env = shop.daemon.env | settings | env
        started.append(Terminal(PERDURE[0], [*PERDURE[1:], *arguments], env=env, **options))
        return started[-1]

    yield start
    for child in started:
        print(repr(child.shown))
        child.close(force=True)
