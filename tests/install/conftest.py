"""perdure as a user gets it: built, and installed far from the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.postgres import open_folder

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", out, ROOT], check=True)
    [built] = out.glob("*.whl")
    return built


@pytest.fixture(scope="session")
def from_wheel(wheel):
    """The `perdure` command of a new environment that has the wheel and what it asks for, and no more."""
    with open_folder() as folder:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--python", sys.executable, "venv"], cwd=folder, check=True)
        install = ["pip", "install", "--python", "venv", wheel, "-c", ROOT / "requirements-dev.txt"]
        subprocess.run([*uv, *install], cwd=folder, check=True)
        yield str(folder / "venv/bin/perdure")


@pytest.fixture
def from_git():
    """The same from the last commit, with pip and the newest dependencies that the project allows."""
    with open_folder() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", f"git+{ROOT.as_uri()}"], check=True)
        yield str(folder / "bin/perdure")
