"""Finding runs on disk and reading their files, which anyone may have written."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from perdure.evals.comparison.records import Result, Summary
from perdure.evals.errors import EvalError

FILE_BYTES_MAX = 200_000_000

_STAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Folder:
    """A folder at or below `run`. Nothing outside `run` is read, whatever a path or a link says."""

    run: Path
    path: Path

    def below(self, relative: str) -> "Folder":
        return Folder(self.run, self.path / relative)

    def has(self, name: str) -> bool:
        try:
            file = (self.path / name).resolve()
            return file.is_relative_to(self.run.resolve()) and file.is_file()
        except (OSError, ValueError, RuntimeError):
            return False

    def text(self, name: str) -> str:
        if not self.has(name):
            raise self._problem(name, "is not in the run's folder")
        file = self.path / name
        try:
            if file.stat().st_size > FILE_BYTES_MAX:
                raise self._problem(name, f"is over {FILE_BYTES_MAX // 10**6} MB, too large to show")
            data = file.read_bytes()
        except OSError as error:
            raise self._problem(name, f"cannot be read: {error.strerror}") from None
        return data.decode(json.detect_encoding(data), errors="replace")

    def read(self, name: str, shape: type[_T]) -> _T:
        """A JSON file, or a JSON Lines file as a list."""
        text = self.text(name)
        if name.endswith(".jsonl"):
            lines = enumerate(text.split("\n"))
            value = [self._parse(name, line, before) for before, line in lines if line.strip()]
        else:
            value = self._parse(name, text, 0)
        try:
            return TypeAdapter(shape).validate_python(value)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])) or "the top level"
            fault = "should be an object" if first["type"] == "model_type" else first["msg"].lower()
            raise self._problem(name, f"is not in niceeval's format ({place}: {fault})") from None

    def _parse(self, name: str, text: str, lines_before: int) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            line = lines_before + error.lineno
            raise self._problem(name, f"is not valid JSON (line {line}: {error.msg.lower()})") from None
        except (RecursionError, ValueError):
            raise self._problem(name, "is nested too deeply, or holds a number that is too long") from None

    def _problem(self, name: str, what: str) -> EvalError:
        return EvalError(f"{self.path / name} {what}.")


@dataclass(frozen=True)
class Run:
    name: str
    folder: Folder
    summary: Summary

    def artifacts(self, result: Result) -> Folder:
        return self.folder.below(result.artifacts_dir or result.id)


def read_run(root: Path, name: str) -> Run:
    folder = Folder(root / name, root / name)
    return Run(name, folder, folder.read("summary.json", Summary))


def locate(folder: Path) -> tuple[Path, list[str]]:
    """The folder of runs, and the runs that `folder` stands for: itself, or those in it, newest first."""
    if Folder(folder, folder).has("summary.json"):
        return folder.resolve().parent, [folder.resolve().name]
    if not (names := run_names(folder)):
        cause = "holds no run with a summary.json" if folder.exists() else "does not exist"
        raise EvalError(f"{folder} {cause}. Make a run with `perdure eval run`, or name another folder.")
    return folder, names


def run_names(root: Path) -> list[str]:
    """The runs under `root`, newest first. A hidden folder is a run that is still being written."""
    try:
        folders = [path for path in root.iterdir() if not path.name.startswith(".")]
        runs = [path for path in folders if Folder(path, path).has("summary.json")]
        return [run.name for run in sorted(runs, key=_stamp, reverse=True)]
    except FileNotFoundError:
        return []
    except OSError as error:
        raise EvalError(f"Cannot read the folder {root}: {error.strerror}.") from None


def _stamp(run: Path) -> str:
    if _STAMP.match(run.name):
        return run.name
    written = datetime.fromtimestamp((run / "summary.json").stat().st_mtime, UTC)  # Someone renamed it.
    return f"{written:%Y-%m-%dT%H-%M-%S}"
