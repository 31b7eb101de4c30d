"""The record as JSON lines and as CSV."""

import csv
import dataclasses
import io
import json
import re
from collections.abc import AsyncIterator, Iterable
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias, get_args

from perdure.client.client import Client
from perdure.client.desk.decisions import Decision
from perdure.client.desk.wording import required, verb, voter
from perdure.client.invisible import reveal
from perdure.client.records import PAGE_SIZE_MAX
from perdure.kernel import RefusedError

Format: TypeAlias = Literal["jsonl", "csv"]

CSV_COLUMNS = (
    *("id", "session", "agent", "kind", "tool", "asked_at", "input", "edited_input", "input_as_run"),
    *("prompt", "rules", "decision", "by", "decided_at", "reason", "always", "votes", "escalations"),
    *("outcome", "ended_at", "shortened", "requirements"),
)
_FORMULA = re.compile("[\t\r\n]|\\s*[-=+@\uff0d\uff1d\uff0b\uff20]")  # With the full-width signs.


async def export_decisions(
    client: Client, form: Format, limit: int | None = None, **filters: Any
) -> AsyncIterator[str]:
    """`Client.decisions` as text, a page at a time. It is refused if some decisions would be missing."""
    if form not in get_args(Format):
        raise RefusedError("invalid", f"the record is exported as 'jsonl' or 'csv', not {form!r}")
    if limit is not None and limit < 1:  # Or nothing would read as everything.
        raise RefusedError("invalid", f"limit must be at least 1, not {limit}")
    text, token = _csv([CSV_COLUMNS]) if form == "csv" else "", ""
    while True:
        size = min(limit or PAGE_SIZE_MAX, PAGE_SIZE_MAX)
        page = await client.decisions_page(**filters, page_size=size, page_token=token)
        entries = page.whole_items()
        yield text + (_csv(map(_cells, entries)) if form == "csv" else "".join(map(_json_line, entries)))
        text, token, limit = "", page.next_page_token, limit and limit - len(entries)
        if not token or limit == 0:
            return


def _json_line(entry: Decision) -> str:
    fields = {name: value for name, value in dataclasses.asdict(entry).items() if "arguments" not in name}
    inputs = {"input": entry.input, "edited_input": entry.edited_input, "input_as_run": entry.input_as_run}
    return json.dumps(fields | inputs, separators=(",", ":")) + "\n"


def _cells(entry: Decision) -> list[str]:
    written = {
        "input": entry.arguments,
        "edited_input": entry.edited_arguments,
        "input_as_run": (entry.edited_arguments or entry.arguments) if entry.ran else "",
        "rules": "\n".join(": ".join(filter(None, (rule.id, rule.reason))) for rule in entry.rules),
        "votes": "\n".join(
            f"{voter(it)} {verb(entry, it.decision)} at {_utc(it.time)}" for it in entry.votes
        ),
        "escalations": "\n".join(f"to {', '.join(it.to)} at {_utc(it.time)}" for it in entry.escalations),
        "requirements": required(entry),
        "shortened": "yes" if entry.shortened else "",
        **{name: _utc(getattr(entry, name)) for name in ("asked_at", "decided_at", "ended_at")},
    }
    return [_as_text(written[name] if name in written else getattr(entry, name)) for name in CSV_COLUMNS]


def _as_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, and a terminal would obey an escape."""
    text = reveal(text, prose=True)
    return f"'{text}" if _FORMULA.match(text) else text


def _csv(rows: Iterable[Iterable[str]]) -> str:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()


def _utc(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s, UTC):%Y-%m-%dT%H:%M:%SZ}" if unix_s else ""
