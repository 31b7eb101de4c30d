"""Following the live output of a task that runs on this replica."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncGenerator
from weakref import WeakKeyDictionary

from perdure.kernel import TaskOutput
from perdure.kernel.internal import OutputRing, Session

_MESSAGE_CHARS_MAX = 200_000  # A message's worth, even at four bytes a character.

# A task that runs again has a new ring. Each ring's cursors count from a random origin, so a cursor from
# another ring lies outside this one, and reads from its start. JavaScript's numbers hold 53 bits.
_ORIGIN_BITS = 52
_origins: WeakKeyDictionary[OutputRing, int] = WeakKeyDictionary()


async def local_output(session: Session, task_id: str, cursor: int) -> AsyncGenerator[TaskOutput, None]:
    """A task's output after `cursor`, until the task ends or its session stops running here."""
    if not (task := session.tasks.handle(task_id)):
        return
    ring = task.output
    origin = _origins.setdefault(ring, secrets.randbits(_ORIGIN_BITS))
    position = cursor - origin
    while session.driving or ring.closed:
        closed, output = ring.closed, ring.read(position)
        position, dropped = output.cursor - len(output.text), output.dropped
        for start in range(0, len(output.text), _MESSAGE_CHARS_MAX):
            text = output.text[start : start + _MESSAGE_CHARS_MAX]
            position += len(text)
            yield TaskOutput(text, origin + position, dropped if start == 0 else 0)
        if closed:
            return
        with contextlib.suppress(TimeoutError):  # To look whether the session has parked or moved.
            async with asyncio.timeout(1.0):
                await ring.wait_past(position)
