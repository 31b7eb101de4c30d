"""`perdure signal`."""

from perdure.cli.common import Json, NewId, SessionId, Text, connect
from perdure.cli.display.output import print_json, say
from perdure.cli.failures import CommandError
from perdure.kernel.internal import parse_json


async def signal(
    session: SessionId,
    topic: str,
    /,
    *,
    data: Text = "null",
    wake: bool = False,
    agent: str = "",
    id: NewId = None,
    json: Json = False,
) -> None:
    """Send a session a signal. It is queued until a call waits for its topic.

    Args:
        topic: What the tool passes to `wait_for`.
        data: Any JSON value.
        wake: If no call takes it, start a run with it.
        agent: Create the session with this agent if it is new.
        id: Your own id for it. A second signal with the same id is dropped.
    """
    try:
        value = parse_json(data)
    except ValueError as error:
        raise CommandError(
            f"""--data must be JSON, such as '{{"stars": 5}}' or '"text"' ({error})."""
        ) from None
    async with connect() as client:
        seq = await client.signal(session, topic, value, wake=wake, agent=agent, command_id=id)
    print_json({"session": session, "seq": seq}) if json else say(f"Sent the signal as event {seq}.")
