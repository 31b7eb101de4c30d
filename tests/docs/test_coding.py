"""Every example in docs/coding.md runs, with the page's own config, the real sandbox and real git."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from perdure.client import RefusedError
from perdure.tools import BubblewrapSandbox
from tests.support.model_server import Call, by_turn
from tests.tools.helpers import GIT, make_files, shell

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]
PAGE = (Path(__file__).parents[2] / "docs/coding.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


async def test_the_library_example(tmp_path, monkeypatch):
    await BubblewrapSandbox.check(install=True)
    monkeypatch.chdir(tmp_path)
    (source,) = blocks("python")
    await eval(compile(source, "coding.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})


async def test_the_daemons_examples_and_a_move_to_another_replica(start_daemon, model_server, tmp_path):
    await BubblewrapSandbox.check(install=True)
    files = {"AGENTS.md": "Use tabs.", "sum.py": "1 - 1\n", ".gitignore": ".venv\n"}
    project = make_files(tmp_path / "project", files)
    shell(project, f"git init -q; git add .; {GIT} commit -qm Start")
    coder = by_turn(
        Call("edit_file", {"path": "sum.py", "old": "-", "new": "+"}),
        Call("bash", {"command": f"{GIT} commit -qam Fix"}),
        Call("subagent", {"agent": "coder.reviewer", "prompt": "Review it."}),
        "Fixed.",
    )
    reviewer = by_turn(Call("read_file", {"path": "sum.py"}), "Fine.")
    model_server.always(lambda it: (reviewer if it.system.startswith("You review") else coder)(it))

    def serve():
        config = blocks("toml")[0].replace('"project"', f'"{project}"')
        files = {".claude/agents/reviewer.md": blocks("markdown")[0]}
        return start_daemon(config, files=files, env={"ANTHROPIC_BASE_URL": model_server.base_url})

    def run(script):
        env = first.env | {"PATH": f"{Path(sys.executable).parent}:{first.env['PATH']}"}
        command = ["bash", "-eo", "pipefail", "-c", script]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    first = serve()
    patching, filtering = blocks("sh")
    run(patching)

    assert (project / "sum.py").read_text() == "1 + 1\n"
    assert all(request.system.endswith("Use tabs.") for request in model_server.requests)
    review = [it for it in model_server.requests if it.system.startswith("You review")][-1]
    assert review.tool_names == ["read_file", "grep"] and "1 + 1" in str(review.tool_results)

    model_server.always("Noted.")
    assert run(filtering) == "FAILED 2\n"
    first.stop()

    async with serve().client() as client:
        command = "git log --format=%s; git status --short; ls .venv/pyvenv.cfg; echo -n 'last Fix'; sleep 1"
        task = (await client.start_task("fix", "bash", {"command": command})).task_id
        live = [it.output async for it in client.watch_task("fix", task, filter="Fix$")]
        assert "".join(live) == "Fix\nlast Fix\n"
        assert (await client.tasks("fix"))[1].content.startswith("Fix\nStart\n.venv/pyvenv.cfg\n")
        assert [it.output async for it in client.watch_task("fix", task, filter="^S")] == ["Start\n"]
        with pytest.raises(RefusedError, match="Invalid pattern"):
            await anext(client.watch_task("fix", task, filter="(?=x)"))
        assert [it.path for it in (await client.files("fix")).items] == ["sum.py"]
        assert await client.patch("fix", exclude="*.py") == b""
        with pytest.raises(RefusedError, match="there is no session"):
            await client.patch("other")
