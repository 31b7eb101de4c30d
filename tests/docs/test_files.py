"""The examples in docs/files.md, against a daemon."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.model_server import Call, by_turn

PAGE = (Path(__file__).parents[2] / "docs/files.md").read_text()
EXAMPLES = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.M | re.S))


@pytest.fixture
def daemon(shop, tmp_path, monkeypatch):
    """The shared daemon, as a reader finds it from a folder that has the page's two files."""
    monkeypatch.chdir(tmp_path)
    Path("invoice.pdf").write_bytes(b"%PDF-1.4\n%%EOF\n")
    Path("invoice.schema.json").write_text('{"type": "object", "required": ["total"]}')
    monkeypatch.setenv("PERDURE_SERVER", shop.daemon.address)
    monkeypatch.setenv("PERDURE_TOKEN", shop.daemon.token)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    write = Call("write_file", {"path": "summary.md", "content": "One kettle."})
    with shop.replying("Extract the total", by_turn(write, '{"number": "7", "total": 89.5}')):
        yield


async def test_the_python_example_prints_the_total_and_the_agents_file(daemon, capsys):
    code = compile(EXAMPLES["python"], "files.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    await eval(code, {"__name__": "__main__"})

    assert capsys.readouterr().out == "89.5\nsummary.md b'One kettle.'\n"


@pytest.mark.system
def test_the_commands_print_the_answer_and_save_the_agents_file(daemon):
    done = subprocess.run(["sh", "-ec", EXAMPLES["sh"]], capture_output=True, text=True, timeout=120)

    assert done.returncode == 0, done.stderr
    assert "89.5" in done.stdout
    assert Path("summary.md").read_text() == "One kettle."
