"""Sends the deltas of busy moments together. A run of writes costs a third less than as many apart."""

import asyncio
from collections.abc import Callable

GAP_S = 0.005
_BUSY_ROUND_CALLS = 8


class Pacer:
    """Makes calls in rounds that are at least `GAP_S` apart. After a quiet gap, a call is made at once."""

    def __init__(self) -> None:
        self.is_busy = False  # As of the last round.
        self._waiting: dict[Callable[[], None], None] = {}
        self._next_round = float("-inf")

    def call(self, function: Callable[[], None]) -> None:
        """Asking again before the round adds nothing."""
        is_first = not self._waiting
        self._waiting[function] = None
        if is_first:
            loop = asyncio.get_running_loop()
            if loop.time() < self._next_round:
                loop.call_at(self._next_round, self._make_round)
            else:
                self._make_round()

    def _make_round(self) -> None:
        self._next_round = asyncio.get_running_loop().time() + GAP_S
        waiting, self._waiting = self._waiting, {}
        self.is_busy = len(waiting) >= _BUSY_ROUND_CALLS
        for function in waiting:
            function()
