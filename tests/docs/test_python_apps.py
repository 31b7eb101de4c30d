"""The files on the page about applications, run and type-checked as a user's project."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = dict(
    re.findall(r"^```\w+\n# ([\w.]+)\n(.*?)^```", (ROOT / "docs/python-apps.md").read_text(), re.M | re.S)
)

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]


@pytest.fixture
def project(tmp_path):
    assert FILES.keys() == {"shop.py", "perdure.toml", "app.py", "test_app.py"}
    for name, text in {**FILES, "support.md": "You handle refunds."}.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def python(*arguments, cwd):
    return subprocess.run([sys.executable, "-m", *arguments], cwd=cwd, capture_output=True, text=True)


def test_its_tests_pass_and_reach_nothing_that_the_config_names(project, monkeypatch):
    monkeypatch.setenv("PERDURE_DATABASE_URL", "postgresql://127.0.0.1:1/production")
    unset = (
        'api_key = { env = "UNSET_KEY" }\n[webhook]\nurl = "http://127.0.0.1:1"\nsecret = { env = "UNSET" }\n'
        '[auth.staff]\nissuer = "http://127.0.0.1:1"\naudience = "perdure"\nroles = "view"\n'
        'client_id = "console"\nclient_secret = { env = "UNSET" }\n'
    )
    (project / "perdure.toml").write_text(FILES["perdure.toml"] + unset)

    done = python("pytest", "--asyncio-mode=auto", "-rP", cwd=project)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 passed" in done.stdout and "Traceback" not in done.stdout + done.stderr


def test_it_passes_mypy_strict_which_knows_the_type_of_deps(project):
    (project / "typo.py").write_text(FILES["shop.py"].replace("deps.prices", "deps.price"))
    options = ["--strict", "--follow-imports=silent", "--cache-dir=.mypy_cache/examples"]

    done = python("mypy", *options, *(project / name for name in ("shop.py", "app.py", "typo.py")), cwd=ROOT)

    [error] = re.findall(r".*error:.*", done.stdout)
    assert "typo.py" in error and '"Shop" has no attribute "price"' in error
