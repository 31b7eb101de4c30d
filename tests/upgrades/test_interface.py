"""A program written against a release keeps working, and the manual teaches only what is public."""

import ast
import json
import re
import tomllib
from pathlib import Path

import pytest

from tests.upgrades.interface import breaks, interface, public_names
from tests.upgrades.release import STORED, Release

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("version", sorted(folder.name for folder in STORED.iterdir()))
def test_every_released_name_argument_flag_and_config_key_is_still_there(version):
    assert list(breaks(json.loads(Release(version).interface.read_text()), interface())) == []


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        ("a b= * c=", False),
        ("a= b= d= * c= e=", False),
        ("a b= c=", False),
        ("a b * c=", True),
        ("b= a= * c=", True),
        ("a * b= c=", True),
        ("a b=", True),
        ("a b= * c= e", True),
    ],
)
def test_a_change_of_arguments_is_a_break_if_an_old_call_would_fail(now, is_broken):
    assert bool(list(breaks({"f": "a b= * c="}, {"f": now}))) == is_broken
    assert list(breaks({"f": ""}, {})) == ["f is gone"]


def test_the_manual_and_the_examples_import_only_public_names():
    pages = [path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    programs = [code for page in pages for code in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)]
    programs += [path.read_text() for path in ROOT.glob("examples/**/*.py")]
    imported = {
        f"{node.module}.{alias.name}"
        for program in programs
        for node in ast.walk(ast.parse(program))
        if isinstance(node, ast.ImportFrom) and re.match(r"perdure\.(?!v1)", node.module or "")
        for alias in node.names
    }
    assert "perdure.kernel.create_agent" in imported
    assert imported - public_names().keys() == set()


def test_the_chart_and_the_typescript_package_have_the_version_of_the_release():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "deploy/helm/perdure/Chart.yaml").read_text()
    assert json.loads((ROOT / "clients/typescript/package.json").read_text())["version"] == version
    assert f"perdure-{version}.tgz" in (ROOT / "docs/typescript.md").read_text()
