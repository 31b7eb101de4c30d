"""Finding and loading `*.eval.py` and `*.experiment.py` files."""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from perdure.evals.datasets import Case
from perdure.evals.definitions import Experiment
from perdure.evals.errors import EvalError
from perdure.evals.trials import Definition
from perdure.kernel.internal import describe

_EVAL, _EXPERIMENT = ".eval.py", ".experiment.py"
_T = TypeVar("_T")


def discover(path: Path) -> tuple[list[Definition], Experiment]:
    """The evals at `path` and, if it is an experiment's file, that experiment.

    An eval's id is its file's path below the nearest folder named `evals`.
    """
    path = path / "evals" if (path / "evals").is_dir() and not any(path.glob(f"*{_EVAL}")) else path
    if not path.exists():
        raise EvalError(f"There is no file or folder named {path}. `perdure init` writes a first eval.")
    if not (path.is_dir() or path.name.endswith((_EVAL, _EXPERIMENT))):
        raise EvalError(f"{path} is not an eval: its name must end in {_EVAL} or {_EXPERIMENT}.")
    given, path = path, path.resolve()
    folder = path if path.is_dir() else path.parent
    root = next((parent for parent in (folder, *folder.parents) if parent.name == "evals"), folder)
    if str(root) not in sys.path:
        sys.path.append(str(root))  # So that evals can share modules of their own.
    experiment = Experiment()
    if path.name.endswith(_EXPERIMENT):
        found = _load(path, Experiment)[1]
        if len(found) != 1:
            raise EvalError(f"{given} must hold one `experiment = Experiment(...)`, not {len(found)}.")
        experiment, path = replace(found.popitem()[1], id=_id(path, root, _EXPERIMENT)), root
    files = sorted(filter(Path.is_file, path.rglob(f"[!.]*{_EVAL}"))) if path.is_dir() else [path]
    if not files:
        raise EvalError(f"There are no evals in {given}. An eval's file has a name that ends in {_EVAL}.")
    evals = [it for file in files for it in _evals_in(file, root)]
    if shared := [id for id, count in Counter(it.id for it in evals).items() if count > 1]:
        raise EvalError(f"Two evals have the id {shared[0]!r}, and would be counted as one. Rename one.")
    return selected(evals, experiment.evals), experiment


def selected(
    evals: Sequence[Definition], patterns: Sequence[str], tags: Sequence[str] = ()
) -> list[Definition]:
    """Those with any of these ids, folders or patterns, and any of these tags. Each must match something."""

    def matches(id: str, pattern: str) -> bool:
        return id == pattern or fnmatchcase(id, pattern) or id.startswith(f"{pattern.rstrip('/')}/")

    for pattern in patterns:
        if not any(matches(it.id, pattern) for it in evals):
            raise EvalError(f"No eval matches {pattern!r}. `perdure eval list` shows their ids.")
    evals = [it for it in evals if not patterns or any(matches(it.id, pattern) for pattern in patterns)]
    for tag in tags:
        if not any(tag in it.tags for it in evals):
            raise EvalError(f"No eval has the tag {tag!r}. `perdure eval list` shows their tags.")
    return [it for it in evals if not tags or set(tags) & set(it.tags)]


def where_in(file: str, error: BaseException) -> int:
    """The last line of `file` that an error passed through, or 0."""
    frames = traceback.walk_tb(error.__traceback__)
    return [0, *(line for frame, line in frames if frame.f_code.co_filename == file)][-1]


def _evals_in(file: Path, root: Path) -> Iterator[Definition]:
    source, found = _load(file, Definition)
    if not found:
        raise EvalError(f"{file} holds no eval. Put @define_eval above an async function.")
    id = _id(file, root, _EVAL)
    for name, definition in found.items():
        it = replace(definition, id=id if len(found) == 1 else f"{id}/{name}", file=str(file), source=source)
        yield from [_of_row(it, case) for case in it.cases] or [it]


def _of_row(definition: Definition, case: Case) -> Definition:
    case = replace(case, key=case.key and f"{definition.id}/{case.key}")
    return replace(definition, id=f"{definition.id}/{case.name}", cases=(), case=case)


def _id(file: Path, root: Path, suffix: str) -> str:
    return file.relative_to(root).as_posix().removesuffix(suffix)


def _read_source(file: Path) -> str:
    try:
        return decode_source(file.read_bytes())
    except (SyntaxError, UnicodeDecodeError):
        raise EvalError("it is not UTF-8 text. Save it as UTF-8.") from None


def _load(file: Path, kind: type[_T]) -> tuple[str, dict[str, _T]]:
    module = sys.modules[f"<{file}>"] = ModuleType(f"<{file}>")
    module.__file__ = str(file)
    try:
        source = _read_source(file)
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        line = where_in(str(file), error)
        raise EvalError(f"{file}{f', line {line}' if line else ''}: {describe(error)}") from None
    return source, {name: value for name, value in vars(module).items() if isinstance(value, kind)}
