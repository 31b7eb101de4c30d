"""The shape of the source, beyond the layers that import-linter holds."""

import graphlib
import re
import sys
from collections import Counter
from pathlib import Path

import grimp
import pytest

MODULES_IN_A_FOLDER_MAX = 21
SHARED_BY_THE_KERNEL = {"perdure.kernel", "perdure.kernel.events", "perdure.kernel.internal"}


@pytest.fixture(scope="module")
def imports():
    """Each module's imports, with those inside functions and under `TYPE_CHECKING`."""
    graph = grimp.build_graph("perdure", cache_dir=None)
    written = [module for module in graph.modules if not module.startswith("perdure.v1")]
    return {module: graph.find_modules_directly_imported_by(module) - {module} for module in written}


def test_no_modules_import_each_other_in_a_cycle(imports):
    assert "perdure.kernel.core.fold" in graphlib.TopologicalSorter(imports).static_order()


def test_no_folder_is_a_heap(imports):
    packages = {module.rpartition(".")[0] for module in imports}
    sizes = Counter(module.rpartition(".")[0] for module in imports if module not in packages)
    assert {package: size for package, size in sizes.items() if size > MODULES_IN_A_FOLDER_MAX} == {}


def test_other_packages_use_only_what_the_kernel_shares(imports):
    outside = [module for module in imports if not module.startswith("perdure.kernel")]
    used = {name for module in outside for name in imports[module] if name.startswith("perdure.kernel")}
    assert used == SHARED_BY_THE_KERNEL


def test_the_small_install_imports_only_what_it_has():
    graph = grimp.build_graph("perdure", include_external_packages=True, cache_dir=None)
    parts = ("kernel", "client", "wire", "v1", "machine", "cli.small", "cli.failures", "cli.commands.worker")
    small = {name for name in graph.modules if f"{name}.".startswith(tuple(f"perdure.{it}." for it in parts))}
    small.discard("perdure.machine.logs")  # Only the daemon imports it.
    used = {name for module in small for name in graph.find_modules_directly_imported_by(module)} - small
    declared = {"docstring_parser", "google", "grpc", "lazy_loader", "packaging", "platformdirs"}
    declared |= {"pydantic", "pydantic_core", "typing_extensions"}
    # Each inside a function, for one feature. tests/install/test_small.py imports every module without them.
    optional = {"jsonschema", "referencing", "re2", "tree_sitter", "tree_sitter_bash"}
    optional |= {"rattler", "opentelemetry"}

    assert used - sys.stdlib_module_names - optional == declared | {"perdure.cli"}


def test_the_files_that_the_architecture_page_names_exist():
    root = Path(__file__).parents[1]
    files = [
        str(path)
        for folder in ("kernel", "server", "clients")
        for path in (root / folder / "perdure").rglob("*")
    ]
    named = re.findall(r"`([\w/]+\.pyi?)`", (root / "docs/architecture.md").read_text())
    assert len(named) > 20
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []


def test_every_possessive_group_reads_alike_on_the_oldest_python():
    """Before 3.11.5, one keeps what its last, failed try had read, unless its last choice is `(?!)`."""
    bare = re.compile(r"(?<!\|\(\?!\))\)(?:[+*?]|\{[\d,{}]+\})\+")
    sources = list(Path(__file__).parents[1].glob("[a-z]*/perdure/**/*.py"))
    assert sources and bare.search("(?:ab)*+") and not bare.search("(?:ab|(?!))*+")
    assert [path for path in sources if bare.search(path.read_text())] == []
