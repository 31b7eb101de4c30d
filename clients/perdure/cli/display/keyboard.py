"""Telling keys that answer a prompt from keys that were meant for something else."""

import asyncio
import contextlib
from collections.abc import Iterable

from prompt_toolkit.application import get_app_session
from prompt_toolkit.input.typeahead import get_typeahead
from prompt_toolkit.key_binding import KeyPress
from prompt_toolkit.keys import Keys

_QUIET_S = 0.5
_LINE_ENDS = (Keys.ControlM, Keys.ControlJ)


class InterruptError(Exception):
    """Ctrl-C at a prompt. A `KeyboardInterrupt` there would stop the whole event loop."""


async def drop_keys_until_quiet() -> bool:
    """Drop all that has been typed, until the keyboard rests. Return whether that ended in mid-line."""
    keyboard = get_app_session().input
    readable, mid_line = asyncio.Event(), False
    with keyboard.raw_mode(), keyboard.attach(readable.set), contextlib.suppress(TimeoutError):
        while True:
            for key in _pressed([*get_typeahead(keyboard), *keyboard.read_keys()]):
                if key == Keys.ControlC:
                    raise InterruptError
                mid_line = key not in _LINE_ENDS
            if keyboard.closed:
                raise EOFError
            readable.clear()
            async with asyncio.timeout(_QUIET_S):
                await readable.wait()
    return mid_line


def came_with_more() -> bool:
    """Whether other text arrived with the line just entered, as in a paste. That text is dropped."""
    return any(key not in _LINE_ENDS for key in _pressed(get_typeahead(get_app_session().input)))


def _pressed(presses: Iterable[KeyPress]) -> list[Keys | str]:
    return [press.key for press in presses if press.key != Keys.CPRResponse]  # The terminal sends those.
