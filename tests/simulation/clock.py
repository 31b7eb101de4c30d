"""An event loop whose time jumps to the next timer, so that hours pass at once and always in one order."""

import asyncio


class VirtualLoop(asyncio.BaseEventLoop):
    """`run_forever` returns when nothing is left to happen, or when things never stop happening."""

    def __init__(self, iterations_max=20_000):
        super().__init__()
        self._selector = self
        self._now = 0.0
        self._iterations = 0
        self._iterations_max = iterations_max
        self.livelocked = False

    def time(self):
        return self._now

    def select(self, timeout):
        self._iterations += 1
        self.livelocked |= self._iterations == self._iterations_max
        if timeout is None or self._iterations % self._iterations_max == 0:
            self.stop()
        else:
            self._now += timeout
        return ()

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass
