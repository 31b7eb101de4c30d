"""Every Python example in the library's guides runs, and passes mypy strict as a user's code."""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GUIDES = ("kernel", "approvals", "approvers", "steps", "context", "models", "tools", "users")
EXAMPLES = {
    f"{page}_{number}": code
    for page in (*GUIDES, "telemetry", "storage")
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.M | re.S), 1
    )
}
# What an example leaves to its reader.
GIVEN = {
    "tools_1": "from perdure.kernel import fake_provider\nmodel = fake_provider([])\nask_me = None\n",
    "models_3": "from typing import Any\nmake_my_provider: Any = None\n",
}


@pytest.mark.parametrize("name", EXAMPLES)
async def test_an_example_runs(name, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    for key in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(key, "unused")  # The examples make providers, and call none.
    source = re.sub(r'postgresql://[^"]+', lambda _: request.getfixturevalue("database_url"), EXAMPLES[name])
    code = compile(GIVEN.get(name, "") + source, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if inspect.iscoroutine(running := eval(code, {"__name__": "__main__"})):
        await running


@pytest.mark.system
@pytest.mark.timeout(600)
def test_the_examples_pass_mypy_strict(tmp_path):
    assert {"kernel_1", "context_1"} <= EXAMPLES.keys()
    for name, code in EXAMPLES.items():
        body = textwrap.indent(GIVEN.get(name, "") + code, "    ")
        (tmp_path / f"{name}.py").write_text(f"async def main() -> None:\n{body}")
    options = ["--strict", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "--cache-dir=.mypy_cache/examples"]
    checked = subprocess.run([*command, *tmp_path.glob("*.py")], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
