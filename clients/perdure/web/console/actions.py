"""What the console's forms do. Each returns the page to go to, or `None` to stay."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias, cast

from starlette.exceptions import HTTPException

from perdure.client import Client, IfBusy
from perdure.kernel.text import parse_object
from perdure.web.forms import number
from perdure.web.rendering import url

Form: TypeAlias = Mapping[str, str]
Action: TypeAlias = Callable[[Client, Form], Awaitable[str | None]]


async def answer(client: Client, form: Form) -> None:
    id, command_id = form["id"], form["command_id"]
    match form["choice"]:
        case "approve":
            await client.approve(id, command_id=command_id)
        case "always-call":
            await client.approve(id, always="call", command_id=command_id)
        case "always-tool":
            await client.approve(id, always="tool", command_id=command_id)
        case "edit":
            try:  # Checked here because, to the daemon, no arguments means the unedited call.
                parse_object(form["arguments"])
            except ValueError as error:
                raise HTTPException(400, f"The arguments must be a JSON object: {error}.") from None
            await client.approve(id, input=form["arguments"], command_id=command_id)
        case "answer":
            await client.answer(id, form["text"], command_id=command_id)
        case "deny":
            await client.deny(id, form["text"].strip(), command_id=command_id)
        case _:
            raise HTTPException(400, "The form does not say how to answer.")


async def start(client: Client, form: Form) -> str:
    receipt = await client.start(form["text"], agent=form["agent"], command_id=form["command_id"])
    return url("sessions", receipt.session)


async def send(client: Client, form: Form) -> None:
    await client.session(form["session"])  # Input would bring a deleted session back.
    if_busy = cast(IfBusy, form["if_busy"] or "steer")
    await client.start(form["text"], session=form["session"], if_busy=if_busy, command_id=form["command_id"])


async def cancel(client: Client, form: Form) -> None:
    await client.cancel(form["session"], command_id=form["command_id"])


async def cancel_task(client: Client, form: Form) -> None:
    await client.cancel_task(form["session"], form["task"], command_id=form["command_id"])


async def fork(client: Client, form: Form) -> str:
    at, restore = number(form["at"], "at"), bool(form["restore_files"])
    made = await client.fork(form["session"], at, restore_files=restore, command_id=form["command_id"])
    return url("sessions", made.session, unrestored=len(made.unrecorded_files))


async def rewind(client: Client, form: Form) -> str:
    at, restore = number(form["at"], "at"), bool(form["restore_files"])
    done = await client.rewind(form["session"], at, restore_files=restore, command_id=form["command_id"])
    return url("sessions", form["session"], unrestored=len(done.unrecorded_files))


ACTIONS: dict[str, Action] = {
    action.__name__.replace("_", "-"): action
    for action in (answer, start, send, cancel, cancel_task, fork, rewind)
}
