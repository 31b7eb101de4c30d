"""The small install, made from a git URL in a clean environment."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.daemon import agent_table
from tests.support.model_server import Call

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
PINNED = ["-c", ROOT / "requirements-dev.txt"]
NEEDED = tomllib.loads((ROOT / "clients/python/pyproject.toml").read_text())["project"]["dependencies"]
PACKAGES_MAX = 13
BILLING = """
def refund(order: int, amount: int = 10) -> str:
    return f"Refunded {amount} for order {order}."
"""
KERNEL = """
import asyncio
from perdure.kernel import create_agent, define_tool, fake_provider, policy, tool_call
import billing

def shell(command: str): ...

model = fake_provider([tool_call("refund", order="7"), tool_call("shell", command="ls"), "Done."])
tools = [billing.refund, define_tool(shell, commands="command")]
asyncio.run(create_agent(model, tools=tools, policy=policy()).send("Go."))
for message in model.requests[-1].messages:
    for result in message.tool_results:
        print(result.content)
create_agent(model, output={"type": "object"})
"""
EVERY_MODULE = """
import importlib, pkgutil
for name in ("perdure.kernel", "perdure.client", "perdure.wire", "perdure.v1"):
    for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
        if not module.name.endswith("_suite"):  # For pytest to import.
            importlib.import_module(module.name)
"""


def run(*command, check=True, **options):
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def installed(environment):
    """Each package's name and version."""
    folders = environment.glob("lib/*/site-packages/*.dist-info")
    return sorted(tuple(folder.stem.split("-")) for folder in folders)


def pip(environment, *arguments):
    run(sys.executable, "-m", "pip", "--python", environment, *arguments)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """A repository of the source as it stands, committed or not."""
    copy = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file() and not name.startswith("tests/"):
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *arguments, cwd=copy)
    return f"git+{copy.as_uri()}"


@pytest.fixture
def environment(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    return tmp_path / "venv"


def small(url):
    return f"{url}#subdirectory=clients/python"


@pytest.mark.parametrize("versions", ["pinned", "oldest"])
def test_it_runs_a_session_a_worker_and_the_kernel(
    versions, url, environment, start_daemon, model_server, tmp_path
):
    wanted = PINNED if versions == "pinned" else [it.replace(">=", "==") for it in NEEDED]
    run(*UV, "pip", "install", "--python", environment, small(url), *wanted)
    python, perdure = environment / "bin/python", environment / "bin/perdure"
    daemon = start_daemon(agent_table(model_server, tools=["billing/*"]))
    here = {"cwd": tmp_path, "env": daemon.env}
    (tmp_path / "billing.py").write_text(BILLING)
    [example] = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/install.md").read_text(), re.M | re.S)
    model_server.script(Call("refund", {"order": 7}), "It is refunded.")

    command = [perdure, "worker", "billing", "--pool", "billing", "--concurrency", "2", "--drain-s", "1.5"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **here) as worker:
        try:
            assert worker.stderr.readline() == "Serving refund to the pool billing.\n"
            assert run(python, "-c", example, **here).stdout == "It is refunded.\n"
            worker.terminate()
            assert worker.wait() == 0
        finally:
            worker.kill()
    assert b"Refunded 10 for order 7." in model_server.requests[-1].raw

    kernel = run(python, "-c", KERNEL, check=False, **here)
    assert kernel.stdout.startswith("Refunded 10 for order 7.\n")
    assert kernel.stdout.endswith("pip install tree-sitter tree-sitter-bash\n")
    assert kernel.stderr.endswith("pip install jsonschema google-re2\n")
    run(python, "-c", EVERY_MODULE, **here)

    for arguments, words in [
        (["serve"], "without #subdirectory=clients/python"),
        ([], "whose only command is `perdure worker`"),
        (["worker", "billing"], "required: --pool"),
        (["worker", "absent", "--pool", "billing"], "perdure: Cannot load absent"),
    ]:
        refused = run(perdure, *arguments, check=False, **here)
        assert refused.returncode and words in refused.stderr and "Traceback" not in refused.stderr
    assert len(installed(environment)) <= PACKAGES_MAX + (versions == "oldest")  # Which needs six too.


def test_it_lets_pytest_start_and_with_the_extra_runs_every_command(url, environment, tmp_path):
    run(*UV, "pip", "install", "--python", environment, small(url), "pytest", *PINNED)
    (tmp_path / "test_own.py").write_text("def test_own(): assert True")
    run(environment / "bin/pytest", "test_own.py", cwd=tmp_path)  # It loads every installed plugin.

    run(*UV, "pip", "install", "--python", environment, f"perdure[full] @ {small(url)}", *PINNED)
    run(environment / "bin/perdure", "init", "shop", cwd=tmp_path)

    assert (tmp_path / "shop/perdure.toml").exists()


def test_pip_replaces_either_install_by_the_other_and_leaves_nothing_behind(url, environment):
    seen = []
    for requirement in (small(url), url, small(url)):
        pip(environment, "install", "--no-deps", "--no-compile", requirement)
        [(_, version)] = installed(environment)
        seen.append((version, set(environment.glob("lib/*/site-packages/perdure/**/*"))))
    pip(environment, "uninstall", "--yes", "perdure")

    full_version, files = seen[1]
    assert seen[0] == seen[2] == (f"{full_version}+small", files) and files
    assert not any(path.is_file() for path in environment.glob("lib/*/site-packages/**/*"))
