"""Words for a mistake in the config: one line with the file, the key and the nearest right spelling."""

import difflib
import json
import re
import typing
from collections.abc import Iterable, Sequence
from pathlib import Path

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from perdure.machine import SetupError

Key = Sequence[str | int]

_EXPECTED = {
    "bool_type": "true or false, without quotes",
    "int_type": "a whole number, without quotes",
    "float_type": "a number, without quotes",
    "string_type": "text in quotes",
    "list_type": "a list in [brackets]",
    "dict_type": "a table",
    "model_type": "a table",
}


def mistake(path: Path | None, key: Key, problem: str) -> SetupError:
    """The error for `problem` at `key` of the file."""
    ending = "" if problem.endswith((".", "?")) else "."
    return SetupError(": ".join(filter(None, [str(path or ""), spell(key), problem + ending])))


def spell(key: Key) -> str:
    """A key as TOML writes it, with list positions counted from 1."""
    parts = (
        f"[{part + 1}]"
        if isinstance(part, int)
        else "." + (part if re.fullmatch(r"[\w-]+", part) else json.dumps(part, ensure_ascii=False))
        for part in key
    )
    return "".join(parts).removeprefix(".")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A question that offers the choice nearest to `word`, after a space, or nothing if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word[:200].casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def not_among(word: str, choices: Iterable[str], noun: str) -> str:
    """Say that there is no `noun` named `word`, and which there are."""
    names = list(choices)
    listed = f"The {noun}s are: {', '.join(names)}." if names else f"There are no {noun}s."
    return f"there is no {noun} {word[:200]!r}.{did_you_mean(word, names)} {listed}"


def explain(path: Path | None, root: type[BaseModel], failure: ValidationError) -> SetupError:
    """The first of pydantic's findings. A misspelt key goes first, as it also shows as a missing one."""
    error = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
    key = [part for part in error["loc"] if part != "[key]"]
    return mistake(path, key, _problem(root, error))


def _problem(root: type[BaseModel], error: ErrorDetails) -> str:
    """Values are never quoted, unless from a fixed list: a misplaced one may be a secret."""
    match error["type"]:
        case "extra_forbidden":
            return _unknown_key(root, error["loc"], is_table=isinstance(error["input"], dict))
        case "missing":
            return "this key is required"
        case "value_error":
            return str(error["ctx"]["error"])
        case "literal_error":
            expected = error["ctx"]["expected"]
            return f"must be {expected}." + did_you_mean(str(error["input"]), re.findall("'(.*?)'", expected))
        case "model_type" if len(error["loc"]) == 2:
            return f"must be a table, such as [{error['loc'][0]}.NAME]"
        case kind if kind in _EXPECTED:
            return f"must be {_EXPECTED[kind]}"
    return re.sub(r"^\w+ should", "must", error["msg"])


def _unknown_key(root: type[BaseModel], key: Key, is_table: bool) -> str:
    table, name = root, str(key[-1])
    for part in key[:-1]:
        if isinstance(part, str) and part in table.model_fields:
            table = _table_in(table.model_fields[part].annotation) or table
    hint = did_you_mean(name, table.model_fields)
    for section, field in reversed(root.model_fields.items()):
        # At the top of the file, a known key most likely lacks its heading.
        other = _table_in(field.annotation)
        if ((table is root and not is_table) or not hint) and other and name in other.model_fields:
            suffix = ".NAME" if typing.get_origin(field.annotation) is dict else ""
            hint = f" It belongs under [{section}{suffix}]."
    return "unknown key." + (hint or f" The keys here are: {', '.join(table.model_fields)}.")


def _table_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_table_in, typing.get_args(annotation))), None)
