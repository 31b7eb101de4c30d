"""A timeout for each wait in a long row of them, such as the reads of a stream."""

import asyncio
from typing import Any


class IdleTimeout:
    """`with` it around a wait, to raise `TimeoutError` after `seconds`, as `asyncio.timeout` would.

    That one makes and cancels a timer for every wait. This one only notes the new deadline, and its timer
    moves on when it finds that it is early. `close` it after the last wait.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = self._timer_due = 0.0
        self._cancels_before = 0
        self._has_expired = False

    def __enter__(self) -> None:
        self._waiter = task = asyncio.current_task(self._loop)
        assert task is not None
        self._cancels_before = task.cancelling()
        self._deadline = self._loop.time() + self.seconds
        if self._timer is None or self._deadline < self._timer_due:
            self._set_timer()

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        task, self._waiter = self._waiter, None
        if self._has_expired and task:
            self._has_expired = False
            if task.uncancel() <= self._cancels_before and kind is asyncio.CancelledError:
                raise TimeoutError from error

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _set_timer(self) -> None:
        self.close()
        self._timer, self._timer_due = self._loop.call_at(self._deadline, self._on_timer), self._deadline

    def _on_timer(self) -> None:
        self._timer = None
        if self._waiter and self._deadline > self._timer_due:
            self._set_timer()
        elif self._waiter:
            self._has_expired = True
            self._waiter.cancel()
