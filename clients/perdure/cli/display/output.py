"""Everything that a command prints goes through here, so that no one else's text can drive the terminal."""

import dataclasses
import json
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

from perdure.client import reveal
from perdure.kernel import Usage

_SGR = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}


def is_interactive() -> bool:
    """Whether a person is there to be asked."""
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr))


def has_colour(stream: TextIO | None = None) -> bool:
    """Whether `stream`, by default standard output, is a terminal whose user wants colour."""
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not plain and (stream or sys.stdout).isatty()


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    """Style text that is already safe."""
    return f"\x1b[{_SGR[style]}m{text}\x1b[0m" if style and text and has_colour(stream) else text


def one_line(text: str) -> str:
    """`text` made safe, on a single line."""
    return reveal(text).replace("\n", " ").replace("\t", " ")


def say(text: str, style: str = "") -> None:
    """Print a command's result."""
    print(paint(reveal(text), style), flush=True)


def note(text: str, style: str = "dim") -> None:
    """Print something about the result, on standard error."""
    print(paint(reveal(text), style, sys.stderr), file=sys.stderr, flush=True)


def note_if_incomplete(incomplete: bool) -> None:
    if incomplete:
        note("The daemon is still reading its logs, so some results may be missing.", "yellow")


def print_json(value: Any) -> None:
    """Print a dict or a dataclass on one line. All but plain ASCII is escaped."""
    fields = value if isinstance(value, dict) else dataclasses.asdict(value)
    print(json.dumps(fields, separators=(",", ":")), flush=True)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, empty: str) -> None:
    """Print aligned columns. On a terminal the last one is cut to fit; ids are never cut."""
    from rich.cells import cell_len, set_cell_size

    table = [[header.upper() for header in headers], *([one_line(str(cell)) for cell in row] for row in rows)]
    if len(table) == 1:
        note(empty)
        return
    widths = [max(cell_len(row[column]) for row in table) for column in range(len(headers) - 1)]
    room = max(terminal_width() - sum(widths) - 2 * len(widths), 20) if sys.stdout.isatty() else sys.maxsize
    for row in table:
        last = row[-1] if cell_len(row[-1]) <= room else set_cell_size(row[-1], room - 1) + "…"
        line = "  ".join([*map(set_cell_size, row, widths), last]).rstrip()
        print(paint(line, "bold") if row is table[0] else line)
    sys.stdout.flush()  # Or a note about the table could come before it.


def print_fields(fields: dict[str, object]) -> None:
    """Print each name beside its value, leaving out those that are empty."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if value != "":
            print(f"{paint(name.ljust(width), 'dim')}  {one_line(str(value))}", flush=True)


def terminal_width() -> int:
    import shutil

    return shutil.get_terminal_size().columns


def span(seconds: float) -> str:
    """A length of time in its largest whole unit."""
    for unit, size_s in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size_s:
            return f"{int(seconds // size_s)}{unit}"
    return f"{max(int(seconds), 0)}s"


def ago(moment: float) -> str:
    return f"{span(time.time() - moment)} ago" if moment else ""


def spent(usage: Usage) -> str:
    return f"{usage.total_tokens:,} tokens" + ("" if usage.cost_usd is None else f", ${usage.cost_usd:.4f}")
