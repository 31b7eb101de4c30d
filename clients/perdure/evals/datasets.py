"""The rows of a JSONL or CSV file, each a case of one eval."""

import csv
import hashlib
import io
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from perdure.evals.errors import EvalError
from perdure.kernel.internal import dump_json, parse_object, shorten

_BYTES_MAX = 50_000_000
_ROWS_MAX = 100_000
_SEPARATORS = ",;\t|"
_SEPARATOR_LINE = re.compile(r'\A"?sep=(.)"?[,;\t]*$', re.MULTILINE)  # Excel's.
_SUM_ROW = re.compile(r"(?:grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*"')
_THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_DAY_NUMBER = re.compile(r"\d{1,5}(?:\.\d+)?")
_Rows = Iterator[tuple[int, dict[str, Any]]]


@dataclass(frozen=True, slots=True)
class Case:
    """One row: its `cells` as the file has them, and the `value` that the eval's function is given.

    `name` is the row's `id`, or else its number. Numbers shift as rows are added, so such a row also has
    a `key`, made from its cells, by which runs are compared.
    """

    name: str
    cells: dict[str, Any]
    value: Any
    key: str = ""


def read_cases(file: Path, row_type: Any = Any) -> list[Case]:
    """Raise `EvalError`, with the file, the line and the cause, for anything that could be misread."""
    try:
        return _cases(file, row_type)
    except EvalError as error:
        raise EvalError(f"{file}: {error}") from None


def _cases(file: Path, row_type: Any) -> list[Case]:
    is_table = file.suffix.lower() in (".csv", ".tsv")
    if not (is_table or file.suffix.lower() in (".jsonl", ".ndjson")):
        raise EvalError("a dataset is a .csv, .tsv or .jsonl file. In a spreadsheet, save it as CSV UTF-8.")
    text, adapter = _text(file), TypeAdapter(row_type)
    cases: list[Case] = []
    lines: dict[str, int] = {}
    copies, has_decimal_commas = Counter[str](), is_table and _separator(text) == ";"
    # The layout is checked first, or a title would be reported as a missing column.
    rows = list(itertools.islice(_table_rows(text) if is_table else _json_rows(text), _ROWS_MAX + 1))
    if len(rows) > _ROWS_MAX:
        raise EvalError(f"it has over {_ROWS_MAX:,} rows. Split it.")
    field_names = _field_names(row_type) if is_table else []
    for line, cells in rows:
        name, key = _id(cells, line), ""
        if name is None:
            digest = hashlib.sha256(json.dumps(cells, sort_keys=True).encode()).hexdigest()[:16]
            copies[digest] += 1
            name, key = str(len(cases) + 1), f"{digest}-{copies[digest]}"
        if lines.setdefault(name, line) != line:
            raise EvalError(f"lines {lines[name]} and {line} both have the id {name!r}. Give each its own.")
        value = _typed(adapter, by_field := _by_field(cells, field_names), line, is_table)
        if is_table:
            _require_sure(by_field, value, line, has_decimal_commas)
        cases.append(Case(name, cells, value, key))
    if not cases:
        raise EvalError("it has no rows." + " Its first line names the columns." * is_table)
    return cases


def _text(file: Path) -> str:
    try:
        if file.stat().st_size > _BYTES_MAX:
            raise EvalError(f"it is over {_BYTES_MAX // 10**6} MB. Split it.")
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EvalError(f"it cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise EvalError("it is not UTF-8 text. Save it as UTF-8, which a spreadsheet calls CSV UTF-8.")
    return text


def _json_rows(text: str) -> _Rows:
    for line, row in enumerate(text.split("\n"), 1):
        if row.strip():
            try:
                yield line, parse_object(row)
            except ValueError as error:
                cause = error.msg if isinstance(error, json.JSONDecodeError) else error
                raise EvalError(f"line {line} should be one whole JSON object: {cause}.") from None


def _table_rows(text: str) -> _Rows:
    records = _records(text)
    first, header = next(records, (0, []))
    names = [name for name in header if name]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise EvalError(f"line {first} names the column {repeated[0]!r} twice.")
    needed = max((at + 1 for at, name in enumerate(header) if name), default=0)
    for line, cells in records:
        if stray := [at for at, cell in enumerate(cells) if cell and not any(header[at : at + 1])]:
            raise EvalError(
                f"line {line} has {shorten(cells[stray[0]], 40)!r} in column {stray[0] + 1}, which has no "
                f"name on line {first}. The first line must name every column, so delete any title above "
                "the names. A cell that holds the separator needs quotes."
            )
        if len(cells) < needed:
            raise EvalError(f"line {line} has {len(cells)} of the {needed} columns that line {first} names.")
        if cells[:needed] == header[:needed]:
            raise EvalError(f"line {line} repeats the names of the columns. Delete it.")
        if _SUM_ROW.fullmatch(cells[0]) and not all(cells[:needed]):
            raise EvalError(f"line {line} looks like a row of totals. Delete it, or fill its empty cells.")
        yield line, {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _records(text: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, and the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), _BYTES_MAX))
    source = io.StringIO(_SEPARATOR_LINE.sub("", text))
    reader, line = csv.reader(source, delimiter=_separator(text), skipinitialspace=True, strict=True), 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise EvalError(f"line {line} has a quote that is not closed, or text after one ({error}).") from None


def _separator(text: str) -> str:
    """The one that the first line uses most, as spreadsheets choose it by the user's language."""
    if declared := _SEPARATOR_LINE.match(text):
        return declared[1]
    first, *rest = _QUOTED.sub("", text[:10_000].lstrip()).split("\n")
    if any(map(first.count, _SEPARATORS)):
        return max(_SEPARATORS, key=first.count)
    # It has one column, or a title. Below a title, most lines have the same separator.
    lines = [line for line in rest if line.strip()]
    return next((it for it in _SEPARATORS if sum(it in line for line in lines) > max(len(lines) / 2, 1)), ",")


def _id(cells: dict[str, Any], line: int) -> str | None:
    for column, value in cells.items():
        if column.lower() == "id":
            if not (isinstance(value, str | int) and str(value).strip()):
                raise EvalError(f"line {line} needs text or a whole number as its {column}.")
            return str(value).strip()
    return None


def _field_names(row_type: Any) -> list[str]:
    if isinstance(row_type, type) and issubclass(row_type, BaseModel):
        return [field.alias or name for name, field in row_type.model_fields.items()]
    if is_dataclass(row_type):
        return [field.name for field in fields(row_type)]
    return [*getattr(row_type, "__required_keys__", ()), *getattr(row_type, "__optional_keys__", ())]


def _by_field(cells: dict[str, Any], field_names: list[str]) -> dict[str, Any]:
    """The column `Order ID` fills `order_id`. Otherwise that field would take its default in silence."""
    unfilled = {_plain_name(name): name for name in field_names if name not in cells}
    if not unfilled:
        return cells
    return {
        column if column in field_names else unfilled.pop(_plain_name(column), column): cell
        for column, cell in cells.items()
    }


def _plain_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _typed(adapter: TypeAdapter[Any], cells: dict[str, Any], line: int, is_table: bool) -> Any:
    """An empty cell of a table is text if that will do, and else leaves its field to its default."""
    given = dict(cells)
    while True:
        try:
            return adapter.validate_python(given)
        except ValidationError as error:
            first = error.errors()[0]
            column = str(first["loc"][0]) if first["loc"] else ""
            if is_table and given.get(column) == "":
                del given[column]
            elif column and column not in cells:
                raise EvalError(f"line {line} has no {column!r}. It has: {', '.join(cells)}.") from None
            else:
                found = shorten(dump_json(cells.get(column, cells)), 80)
                raise EvalError(f"line {line}, {column or 'the row'} is {found}: {first['msg']}.") from None


def _require_sure(cells: dict[str, str], value: Any, line: int, has_decimal_commas: bool) -> None:
    """Refuse a cell that its type accepts, but may have read as something else than was meant."""
    for column, cell in cells.items():
        read = value.get(column) if isinstance(value, dict) else getattr(value, column, None)
        if isinstance(read, float) and cell and not math.isfinite(read):
            raise EvalError(f"line {line}, {column} is {cell}. Write a number, or leave the cell empty.")
        if isinstance(read, date) and _DAY_NUMBER.fullmatch(cell):
            raise EvalError(
                f"line {line}, {column} is {cell}, a spreadsheet's number for a day. Write it as 2026-01-31."
            )
        if has_decimal_commas and _THOUSANDS_OR_DECIMALS.fullmatch(cell) and not isinstance(read, str | None):
            raise EvalError(
                f"line {line}, {column} is {cell}, whose point may mark thousands or decimals. "
                "Write it without the point, or with another number of decimals."
            )
