"""Text files as people save them, and the `.env` file."""

import contextlib
import io
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables

from perdure.machine import SetupError

_FILE_BYTES_MAX = 10_000_000
_from_dotenv: dict[str, str] = {}  # What we put in the environment, which a later reading may replace.


def read_text(path: Path) -> str:
    """A Unicode file's text, with no byte-order mark and plain line ends. Raises `SetupError`."""
    try:
        with path.open("rb") as file:
            data = file.read(_FILE_BYTES_MAX + 1)
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    if len(data) > _FILE_BYTES_MAX:
        raise SetupError(f"{path} is over {_FILE_BYTES_MAX} bytes. Is it the right file?")
    encoding = json.detect_encoding(data)  # Unicode only: a guess will not do for a secret or a rule.
    if "\0" in data.decode(encoding, "replace"):
        raise SetupError(f"{path} is not UTF-8 text. Save the file as UTF-8.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding).read().lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = len((error.object[: error.start] + b".").splitlines())
        raise SetupError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None


@contextlib.contextmanager
def dotenv_applied(path: Path) -> Iterator[None]:
    """Put the file's variables in the environment, under the real ones. If the block fails, undo that."""
    before = dict(_from_dotenv)
    real = {name: value for name, value in os.environ.items() if before.get(name) != value}
    # A virtual environment is often a folder of this name.
    _export(_parse_dotenv(path, real) if path.exists() and not path.is_dir() else {})
    try:
        yield
    except BaseException:
        _export(before)
        raise


def _parse_dotenv(path: Path, real: Mapping[str, str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for entry in parse_stream(io.StringIO(read_text(path))):
        if entry.error or (entry.key and (entry.value is None or "=" in entry.key)):
            # Blank lines before an entry count as part of it. The line may hold a secret, so is not quoted.
            text = entry.original.string
            line = entry.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise SetupError(f"{path}: line {line} is not NAME=VALUE. Check its = and its quotes.")
        if entry.key and entry.value is not None and entry.key not in real:
            known = {**values, **real}
            value = "".join(part.resolve(known) for part in parse_variables(entry.value))
            # As UTF-8 bytes, so that it can be set whatever the locale.
            values[entry.key] = os.fsdecode(value.encode(errors="surrogateescape"))
    return values


def _export(values: Mapping[str, str]) -> None:
    for name, value in _from_dotenv.items():
        if name not in values and os.environ.get(name) == value:
            del os.environ[name]
    os.environ.update(values)
    _from_dotenv.clear()
    _from_dotenv.update(values)
