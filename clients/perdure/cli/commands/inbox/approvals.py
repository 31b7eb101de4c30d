"""`perdure approvals`, `approve`, `deny` and `answer`."""

import asyncio
import contextlib
from dataclasses import replace
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter

from perdure.cli.commands.inbox.batches import answer_several
from perdure.cli.commands.inbox.decided import export_decided, list_decided
from perdure.cli.common import (
    POSITIVE,
    Json,
    JsonObject,
    Moment,
    Text,
    confirm,
    connect,
    unix_time,
    unless_not_found,
)
from perdure.cli.display.output import ago, is_interactive, note, print_json, print_table, say
from perdure.cli.display.wording import later_lines, request_card, standing, verdict, wanted
from perdure.cli.failures import CommandError
from perdure.client import Client, Inputs, PendingRequest
from perdure.client.racing import first_of
from perdure.kernel import Always, events as e, still_needed
from perdure.kernel.events import Resolution
from perdure.wire import event_to_json

RequestId: TypeAlias = Annotated[str, Parameter(help="The request's id, as `perdure approvals` lists it.")]
Yes: TypeAlias = Annotated[bool, Parameter(help="With several requests, do not ask for a confirmation.")]

_ROWS_CHECKED_MAX = 200
_READS_AT_ONCE = 8


async def approvals(
    *,
    watch: bool = False,
    decided: bool = False,
    search: Text = "",
    agent: str = "",
    session: str = "",
    tool: str = "",
    by: str = "",
    decision: Resolution | None = None,
    since: Moment = "",
    until: Moment = "",
    limit: Annotated[int | None, POSITIVE] = None,
    full: bool = False,
    json: Json = False,
    csv: bool = False,
) -> None:
    """List what waits for a person, with what you can answer first, or what has been decided.

    Args:
        watch: Keep going. On a terminal, ask about each request as it arrives.
        decided: List closed requests, the latest decision first.
        search: Only those that have all of these words.
        agent: Only this agent's requests, and its subagents'.
        session: Only this session's requests, and its subagents'.
        tool: Only calls of this tool.
        by: With --decided, only those that this person voted on.
        decision: With --decided, only those that were closed in this way.
        since: Only those asked, or decided, since a date (2026-01-31) or an age (2h, 7d).
        until: Only those asked, or decided, before a date or an age.
        limit: With --decided, at most this many. By default the table has 50, and JSON and CSV have all.
        full: Show each request whole, in place of the table.
        csv: With --decided, print CSV.
    """
    after, before = unix_time(since), unix_time(until)
    if watch and (decided or search or tool or since or until):
        raise CommandError("--watch goes with --agent and --session, and with no other filter.")
    if not decided and (by or decision or limit or csv):
        raise CommandError("--by, --decision, --limit and --csv are for closed requests. Add --decided.")
    if json and csv:
        raise CommandError("Give --json or --csv, and not both.")
    if decided:
        filters = {"search": search, "agent": agent, "session": session, "tool": tool, "by": by}
        wanted_ones = filters | {"decision": decision or "", "since": after, "until": before}
        if json or csv:
            return await export_decided("csv" if csv else "jsonl", limit, wanted_ones)
        return await list_decided(limit, wanted_ones, full=full)
    if watch and is_interactive() and not json:
        return await _inbox(agent, session)
    async with connect() as client:
        if watch:
            return await _stream(client, agent, session, json)
        pending = await client.approvals(
            agent=agent,
            session=session,
            tool=tool,
            search=search,
            asked_after=after,
            asked_before=before,
            answerable_first=not json,
        )
        if json or (full and pending):
            for request in pending:
                await _print(client, request, json)
        else:
            marked = await _with_later_input(client, pending[:_ROWS_CHECKED_MAX])
            rows = [
                (it.id, it.agent, it.kind + "*" * (it.id in marked), ago(it.event.time), _gist(it))
                for it in pending
            ]
            where = f" in session {session!r}" * bool(session) + f" for agent {agent!r}" * bool(agent)
            where += " that matches" * bool(search or tool or since or until)
            print_table(
                ("id", "agent", "kind", "asked", "request"), rows, empty=f"Nothing is waiting{where}."
            )
            if marked:
                note("* Someone wrote a message that the agent had not read. --full shows it.", "red")
            if len(pending) > _ROWS_CHECKED_MAX:
                note(
                    f"Only the first {_ROWS_CHECKED_MAX} were checked for unread messages. --full checks all."
                )


def approve(
    id: RequestId,
    /,
    *more: str,
    input: JsonObject = None,
    always: bool = False,
    always_tool: bool = False,
    yes: Yes = False,
    json: Json = False,
) -> None:
    """Allow a call, or several. Under a quorum, this is one vote.

    Args:
        more: The ids of more requests. Each is shown, and one question confirms them all.
        input: A JSON object to run it with, in place of its arguments. It must name all that the call has.
        always: Also allow this exact call for the rest of the session.
        always_tool: Also allow any call of this tool for the rest of the session.
    """
    scope: Always = "tool" if always_tool else "call" if always else ""
    if more and (input is not None or scope):
        raise CommandError("--input, --always and --always-tool are for one request at a time.")
    if more:
        return answer_several([id, *more], allow=True, yes=yes, json=json)
    # Inside the event loop, Ctrl-C would not end the question.
    if is_interactive() and not json and (unread := asyncio.run(_unread_lines(id))):
        for line, style in unread:
            note(line, style)
        if not confirm(f"Approve {id} anyway?"):
            raise CommandError("Nothing was approved.")
    asyncio.run(_approve(id, input, scope, json))


async def _approve(id: str, input: str | None, scope: Always, json: bool) -> None:
    async with connect() as client:
        seq = await client.approve(id, input=input, always=scope)
        logged = await client.event(id.rpartition(".")[0], seq)
    needs = still_needed(logged.requirements) if isinstance(logged, e.Vote | e.Resolved) else ""
    if json:
        print_json({"id": id, "seq": seq} | ({"needs": needs} if needs else {}))
    elif isinstance(logged, e.Vote):
        say(f"Your approval of {id} is counted. It still needs {needs}.")
    elif isinstance(logged, e.Resolved) and logged.decision == "edited":
        say(f"Edited {id}. A new request for the edited call needs {needs}.")
    else:
        say(f"Approved {id}.")


async def _unread_lines(id: str) -> list[tuple[str, str]]:
    async with connect() as client:
        for request in await client.approvals(session=id.rpartition(".")[0]):
            if request.id == id:
                inputs = await _inputs(client, request)
                return later_lines(inputs.later, has_more=inputs.has_more)
    return []


def deny(id: RequestId, /, *more: str, reason: Text = "", yes: Yes = False, json: Json = False) -> None:
    """Deny a call or decline a question, or several.

    Args:
        more: The ids of more requests. Each is shown, and one question confirms them all.
        reason: Why. The model reads it.
    """
    if more:
        return answer_several([id, *more], allow=False, reason=reason, yes=yes, json=json)
    asyncio.run(_deny(id, reason, json))


async def _deny(id: str, reason: str, json: bool) -> None:
    async with connect() as client:
        _report("Denied", id, await client.deny(id, reason), json)


async def answer(id: RequestId, text: Text, /, *, failed: bool = False, json: Json = False) -> None:
    """Answer a question, or give a call's real result.

    Args:
        text: The answer, or what a call whose outcome is unknown really did.
        failed: Record that result as a failure.
    """
    async with connect() as client:
        _report("Answered", id, await client.answer(id, text, failed=failed), json)


def _report(verb: str, id: str, seq: int, json: bool) -> None:
    print_json({"id": id, "seq": seq}) if json else say(f"{verb} {id}.")


def _gist(request: PendingRequest) -> str:
    needs = still_needed(request.requirements)
    return f"(needs {needs}) " * bool(needs) + wanted(request.event)


def _as_json(request: PendingRequest) -> dict[str, Any]:
    return {
        "id": request.id,
        "session": request.session,
        "tool": request.tool,
        "input": request.input,
        "status": "pending",
        "kind": request.kind,
        "agent": request.agent,
        "ancestors": request.ancestors,
        "needs": still_needed(request.requirements),
        **event_to_json(replace(request.event, requirements=request.requirements)),
    }


async def _print(client: Client, request: PendingRequest, json: bool) -> None:
    with unless_not_found():
        request = await client.whole_request(request)
        if json:
            return print_json(_as_json(request))
        for line, style in request_card(request, await _inputs(client, request)):
            say(line, style)


async def _inputs(client: Client, request: PendingRequest) -> Inputs:
    inputs = Inputs((), (), has_more=False)
    with unless_not_found():
        inputs = await client.inputs(request.session, request.event.seq)
    return inputs


async def _with_later_input(client: Client, requests: list[PendingRequest]) -> set[str]:
    room = asyncio.Semaphore(_READS_AT_ONCE)

    async def has_later(request: PendingRequest) -> bool:
        async with room:
            return bool((await _inputs(client, request)).later)

    found = await asyncio.gather(*map(has_later, requests))
    return {request.id for request, has in zip(requests, found, strict=True) if has}


async def _stream(client: Client, agent: str, session: str, json: bool) -> None:
    shown: dict[str, PendingRequest] = {}
    async for change in client.watch_approvals(agent=agent, session=session):
        for request in change.opened:
            shown[request.id] = request
            await _print(client, request, json)
        for request in change.updated:
            shown[request.id] = request
            if json:
                print_json(_as_json(request) | {"status": "updated"})
            else:
                say(f"{request.id}: {standing(request.requirements)}")
        for closed in change.closed:
            ending = {"status": "closed", "decision": closed.decision, "by": closed.by}
            request = shown.pop(closed.id)
            print_json(_as_json(request) | ending) if json else say(f"{closed.id} was {verdict(closed)}.")


async def _inbox(agent: str, session: str) -> None:
    from perdure.cli.display.asking import Asker
    from perdure.cli.display.keyboard import InterruptError
    from perdure.cli.display.terminal import tell_above_prompt

    async with connect(tell_above_prompt) as client:
        asker = Asker(client, tell_above_prompt, may_skip=True)

        async def ask() -> None:
            idle = not (await client.approvals_page(agent=agent, session=session, page_size=1)).items
            while True:
                if idle:
                    note("Waiting for requests. Ctrl-C leaves.")
                request = await asker.next_request()
                note(f"\n{asker.waiting} waiting")
                await asker.ask(request)
                idle = not asker.waiting

        with contextlib.suppress(InterruptError, EOFError):
            await first_of(ask(), asker.follow(agent=agent, session=session))
