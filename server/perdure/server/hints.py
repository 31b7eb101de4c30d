"""Waking a loop on a hint that it has work, and by the clock in case a hint was lost."""

import asyncio
import contextlib
import math
from typing import Generic, TypeVar

_Key = TypeVar("_Key")


class Hints(Generic[_Key]):
    """What has changed since a loop last looked. `None` means everything, as at first and at each poll."""

    def __init__(self, poll_interval_s: float, keys_max: float = math.inf) -> None:
        self.poll_interval_s = poll_interval_s
        self._keys_max = keys_max
        self._keys: set[_Key] | None = None
        self._poll_at: float | None = None  # Counted from the end of the last look at everything.
        self._any = asyncio.Event()
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf
        self.has_rung = False  # The loop clears this once it has looked for the next time.
        self.wake = self._any.set

    def add(self, key: _Key | None = None) -> None:
        if key is None or self._keys is None or len(self._keys) >= self._keys_max:
            self._keys = None
        else:
            self._keys.add(key)
        self.wake()

    def wake_in(self, seconds: float) -> None:
        """Wake the loop then. Only the soonest time is kept."""
        loop = asyncio.get_running_loop()
        if loop.time() + seconds < self._alarm_at:
            if self._alarm:
                self._alarm.cancel()
            self._alarm, self._alarm_at = loop.call_later(seconds, self._ring), loop.time() + seconds

    async def take(self, timeout_s: float = math.inf) -> set[_Key] | None:
        """Wait for a hint, the next poll or the timeout."""
        now = asyncio.get_running_loop().time
        poll_at = self._poll_at or now() + self.poll_interval_s
        if self._keys is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(poll_at - now(), timeout_s)):
                    await self._any.wait()
        self._any.clear()
        keys, self._keys = None if now() >= poll_at else self._keys, set()
        self._poll_at = None if keys is None else poll_at
        return keys

    def _ring(self) -> None:
        self._alarm, self._alarm_at, self.has_rung = None, math.inf, True
        self.wake()
