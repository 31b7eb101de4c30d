"""`perdure approvals`, `approve`, `deny` and `answer`."""

import asyncio
import contextlib
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter

from perdure.cli.common import Json, JsonObject, Text, confirm, connect
from perdure.cli.display.output import ago, is_interactive, note, print_json, print_table, say
from perdure.cli.display.wording import later_lines, request_card, verdict, wanted
from perdure.cli.failures import CommandError
from perdure.client import Client, Inputs, PendingRequest, RefusedError
from perdure.client.racing import first_of
from perdure.kernel import Always
from perdure.wire import event_to_json

RequestId: TypeAlias = Annotated[str, Parameter(help="The request's id, as `perdure approvals` lists it.")]

_ROWS_CHECKED_MAX = 200
_READS_AT_ONCE = 8


async def approvals(
    *, watch: bool = False, agent: str = "", session: str = "", full: bool = False, json: Json = False
) -> None:
    """List what waits for a person.

    Args:
        watch: Keep going. On a terminal, ask about each request as it arrives.
        agent: Only this agent's requests, and its subagents'.
        session: Only this session's requests, and its subagents'.
        full: Show each request whole, in place of the table.
    """
    if watch and is_interactive() and not json:
        return await _inbox(agent, session)
    async with connect() as client:
        if watch:
            return await _stream(client, agent, session, json)
        pending = await client.approvals(agent=agent, session=session)
        if json or (full and pending):
            for request in pending:
                await _print(client, request, json)
        else:
            marked = await _with_later_input(client, pending[:_ROWS_CHECKED_MAX])
            rows = [
                (it.id, it.agent, it.kind + "*" * (it.id in marked), ago(it.event.time), wanted(it.event))
                for it in pending
            ]
            where = f" in session {session!r}" * bool(session) + f" for agent {agent!r}" * bool(agent)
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
    *,
    input: JsonObject = None,
    always: bool = False,
    always_tool: bool = False,
    json: Json = False,
) -> None:
    """Allow a call.

    Args:
        input: A JSON object to run it with, in place of its arguments. It must name all that the call has.
        always: Also allow this exact call for the rest of the session.
        always_tool: Also allow any call of this tool for the rest of the session.
    """
    scope: Always = "tool" if always_tool else "call" if always else ""
    # Inside the event loop, Ctrl-C would not end the question.
    if is_interactive() and not json and (unread := asyncio.run(_unread_lines(id))):
        for line, style in unread:
            note(line, style)
        if not confirm(f"Approve {id} anyway?"):
            raise CommandError("Nothing was approved.")
    asyncio.run(_approve(id, input, scope, json))


async def _approve(id: str, input: str | None, scope: Always, json: bool) -> None:
    async with connect() as client:
        _report("Approved", id, await client.approve(id, input=input, always=scope), json)


async def _unread_lines(id: str) -> list[tuple[str, str]]:
    async with connect() as client:
        for request in await client.approvals(session=id.rpartition(".")[0]):
            if request.id == id:
                inputs = await _inputs(client, request)
                return later_lines(inputs.later, has_more=inputs.has_more)
    return []


async def deny(id: RequestId, /, *, reason: Text = "", json: Json = False) -> None:
    """Deny a call or decline a question.

    Args:
        reason: Why. The model reads it.
    """
    async with connect() as client:
        _report("Denied", id, await client.deny(id, reason), json)


async def answer(id: RequestId, text: Text, /, *, json: Json = False) -> None:
    """Answer a question, or give a call's real result.

    Args:
        text: The answer, or what a call whose outcome is unknown really did.
    """
    async with connect() as client:
        _report("Answered", id, await client.answer(id, text), json)


def _report(verb: str, id: str, seq: int, json: bool) -> None:
    print_json({"id": id, "seq": seq}) if json else say(f"{verb} {id}.")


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
        **event_to_json(request.event),
    }


async def _print(client: Client, request: PendingRequest, json: bool) -> None:
    request = await client.whole_request(request)
    if json:
        return print_json(_as_json(request))
    for line, style in request_card(request, await _inputs(client, request)):
        say(line, style)


async def _inputs(client: Client, request: PendingRequest) -> Inputs:
    try:
        return await client.inputs(request.session, request.event.seq)
    except RefusedError as refusal:
        if refusal.code != "not_found":  # Otherwise its session was deleted just now.
            raise
        return Inputs((), (), has_more=False)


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
