"""What the console's forms do. Each returns the page to go to, or `None` to stay."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias, cast

from starlette.exceptions import HTTPException

from perdure.client import Client, IfBusy, RefusedError
from perdure.kernel import Always, Request
from perdure.kernel.internal import dump_json, parse_json, parse_object
from perdure.web.console.argument_fields import edited_arguments
from perdure.web.console.cards import input_ids, text_digest
from perdure.web.console.live import Person
from perdure.web.console.schedules import SCHEDULE_ACTIONS
from perdure.web.forms import number
from perdure.web.rendering import url

Form: TypeAlias = Mapping[str, str]
Action: TypeAlias = Callable[[Client, Form], Awaitable[str | None]]

_ALLOWING: dict[str, Always] = {"approve": "", "edit": "", "always-call": "call", "always-tool": "tool"}


async def perform(action: Action, client: Client, form: dict[str, str]) -> str | None:
    """Do what a form asks: once, and only as the person whom its page named."""
    if form["person"] and (person := Person(await client.whoami())).id != form["person"]:
        problem = f"This browser is now signed in as {person.token.name}, so nothing was done."
        raise HTTPException(409, f"{problem} Reload the page.")
    if form["page_id"] and not form["command_id"]:
        form["command_id"] = text_digest(repr((action.__name__, sorted(form.items()))))
    return await action(client, form)


async def answer(client: Client, form: Form) -> None:
    id, command_id = form["id"], form["command_id"]
    if form["seq"] and form["choice"] != "deny":
        await _require_read(client, id, number(form["seq"], "seq"), form["read"].split())
    match form["choice"]:
        case choice if choice in _ALLOWING:
            edit = await _edit(client, form)
            await client.approve(id, input=edit, always=_ALLOWING[choice], command_id=command_id)
        case "answer":
            await client.answer(id, form["text"], failed=bool(form["failed"]), command_id=command_id)
        case "deny":
            await client.deny(id, form["text"].strip(), command_id=command_id)
        case _:
            raise HTTPException(400, "The form does not say how to answer.")


async def _require_read(client: Client, id: str, seq: int, read: list[str]) -> None:
    """The card may be behind the log, by a moment or by an outage."""
    session = id.rpartition(".")[0]
    later = (await client.inputs(session, seq)).later
    unread = [sent for sent, key in zip(later, input_ids(later), strict=True) if key not in read]
    # If it is closed, this may be the retry of an answer that arrived, which the daemon can tell.
    if unread and any(request.id == id for request in await client.approvals(session=session)):
        problem = f"Nothing was sent, because {unread[-1].by or 'someone'} has just written to this agent."
        raise HTTPException(409, f"{problem} Read the message on the card, then answer again.")


async def _edit(client: Client, form: Form) -> str | None:
    as_json, in_fields = _edit_as_json(form), await _edit_in_fields(client, form)
    if as_json and in_fields:
        raise HTTPException(400, "Both the fields and the JSON were changed. Edit only one of them.")
    return as_json or in_fields


async def _edit_in_fields(client: Client, form: Form) -> str | None:
    """What was left alone comes from the log, so it never passes through a browser's idea of a number."""
    if not form["layout"]:
        return None
    request = await client.event(form["id"].rpartition(".")[0], number(form["seq"], "seq"))
    if not (isinstance(request, Request) and request.id == form["id"]):
        raise HTTPException(400, "The form does not say which request it edits.")
    try:
        edited = edited_arguments(request.input, form["layout"], form)
    except ValueError as error:
        raise HTTPException(400, f"Nothing was sent: {error}.") from None
    return None if edited is None else dump_json(edited)


def _edit_as_json(form: Form) -> str | None:
    if form["choice"] != "edit" and form["unedited"] in ("", text_digest(form["arguments"])):
        return None
    try:  # Checked here because, to the daemon, no arguments means the unedited call.
        parse_object(form["arguments"])
    except ValueError as error:
        raise HTTPException(400, f"The arguments must be a JSON object: {error}.") from None
    return form["arguments"]


async def start(client: Client, form: Form) -> str:
    receipt = await client.start(form["text"], agent=form["agent"], command_id=form["command_id"])
    return url("sessions", receipt.session)


async def send(client: Client, form: Form) -> None:
    await client.session(form["session"])  # Input would bring a deleted session back.
    if_busy = cast(IfBusy, form["if_busy"] or "steer")
    await client.start(form["text"], session=form["session"], if_busy=if_busy, command_id=form["command_id"])


async def cancel(client: Client, form: Form) -> None:
    await client.cancel(form["session"], withdraw=True, command_id=form["command_id"])


async def withdraw(client: Client, form: Form) -> None:
    await client.withdraw(form["session"], number(form["seq"], "seq"), command_id=form["command_id"])


async def signal(client: Client, form: Form) -> None:
    try:
        data = parse_json(form["data"].strip() or "null")
    except ValueError as error:
        raise HTTPException(400, f"The data must be JSON, with text in double quotes ({error}).") from None
    # Two people who answer one wait alike send one signal, or the second would be left for the next wait.
    command_id = text_digest(repr((form["topic"], form["since"], data)))
    await client.signal(form["session"], form["topic"], data, command_id=command_id)


async def cancel_task(client: Client, form: Form) -> None:
    await client.cancel_task(form["session"], form["task"], command_id=form["command_id"])


async def fork(client: Client, form: Form) -> str:
    at, restore = number(form["at"], "at"), bool(form["restore_files"])
    made = await client.fork(form["session"], at, restore_files=restore, command_id=form["command_id"])
    return url("sessions", made.session, unrestored=len(made.unrecorded_files))


async def rewind(client: Client, form: Form) -> str:
    at, restore = number(form["at"], "at"), bool(form["restore_files"])
    head = number(form["head"], "head") or None
    try:
        done = await client.rewind(
            form["session"], at, restore_files=restore, expected_head=head, command_id=form["command_id"]
        )
    except RefusedError as refusal:
        if "head" not in refusal.details:
            raise
        problem = "Nothing was rewound, because the session has gone on since this page was loaded."
        raise HTTPException(409, f"{problem} Go back to now, and read what is new.") from None
    return url("sessions", form["session"], unrestored=len(done.unrecorded_files))


async def forget_tool(client: Client, form: Form) -> str:
    await client.forget_tool(form["pool"], form["name"])
    return url("workers")


ACTIONS: dict[str, Action] = {
    action.__name__.replace("_", "-"): action
    for action in (
        answer,
        start,
        send,
        cancel,
        withdraw,
        signal,
        cancel_task,
        fork,
        rewind,
        forget_tool,
        *SCHEDULE_ACTIONS,
    )
}
