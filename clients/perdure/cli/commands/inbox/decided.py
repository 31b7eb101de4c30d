"""`perdure approvals --decided`: the record."""

import time
from collections.abc import Iterator
from typing import Any

from perdure.cli.common import connect
from perdure.cli.display.output import note, note_if_incomplete, one_line, print_table, say
from perdure.cli.display.wording import argument_lines, gist
from perdure.client import Decision
from perdure.client.desk.exports import Format, export_decisions
from perdure.client.desk.wording import deciders, timeline, verdict

_TABLE_ROWS = 50
_PAGE_SIZE_MAX = 1000


async def export_decided(form: Format, limit: int | None, filters: dict[str, Any]) -> None:
    async with connect() as client:
        async for text in export_decisions(client, form, limit, **filters):
            print(text, end="", flush=True)


async def list_decided(limit: int | None, filters: dict[str, Any], *, full: bool) -> None:
    most, token = limit or _TABLE_ROWS, ""
    found: list[Decision] = []
    async with connect() as client:
        while True:
            size = min(most - len(found), _PAGE_SIZE_MAX)
            page = await client.decisions_page(**filters, page_size=size, page_token=token)
            found += page.items
            if not (token := page.next_page_token) or len(found) == most:
                break
    if full and found:
        for entry in found:
            for line, style in _in_full(entry):
                say(line, style)
    else:
        headers = ("id", "decided", "decision", "by", "call", "request")
        print_table(headers, map(_row, found), empty="No such request has been decided.")
    if token:
        note("There are more. Raise --limit to see them.")
    note_if_incomplete(page.incomplete)


def _row(entry: Decision) -> tuple[str, ...]:
    call = f"{entry.tool} {entry.edited_arguments or entry.arguments}"
    return (
        entry.id,
        _local(entry.decided_at)[:-3],
        verdict(entry),
        ", ".join(deciders(entry)),
        entry.outcome.replace("_", " "),
        gist(call if entry.kind in ("approval", "unknown_outcome") else entry.prompt),
    )


def _in_full(entry: Decision) -> Iterator[tuple[str, str]]:
    facts = (entry.id, entry.agent, entry.tool, verdict(entry))
    yield one_line(" · ".join(filter(None, facts))), "bold"
    if entry.prompt:
        yield "  The model said:" if entry.kind == "approval" else "  It asked:", "dim"
        yield from ((f"  │ {line}", "dim") for line in entry.prompt.split("\n"))
    for rule in entry.rules:
        yield one_line(f"  Rule: {rule.id} {rule.reason}".rstrip()), "dim"
    edit = "As run" if entry.ran else "As edited"
    for heading, input in (("As asked", entry.input), (edit, entry.edited_input)):
        if input:
            yield f"  {heading}:", ""
            yield from ((f"    {line}", "") for pair in input.items() for line in argument_lines(*pair))
    for moment, text in timeline(entry):
        yield one_line(f"  {_local(moment)}  {text}"), ""
    if entry.reason:
        yield "  Answer:" if entry.decision == "allow" else "  Reason:", ""
        yield from ((f"  │ {line}", "") for line in entry.reason.split("\n"))
    if entry.shortened:
        yield f"  Some of this is cut short. `perdure log {entry.session} --json` has all of it.", "yellow"


def _local(unix_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_s))
