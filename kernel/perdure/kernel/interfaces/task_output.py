"""A task's live output: the latest of it, read by cursor."""

import asyncio
from collections import deque
from dataclasses import dataclass

OUTPUT_CHARS_MAX = 1_000_000


@dataclass(frozen=True, slots=True)
class TaskOutput:
    """Output up to `cursor`. `dropped` counts the characters before `text` that were lost unread."""

    text: str
    cursor: int
    dropped: int = 0


class OutputRing:
    def __init__(self) -> None:
        self.closed = False
        self._chunks: deque[str] = deque()
        self._start = 0
        self._end = 0
        self._changed = asyncio.Event()

    def write(self, text: str) -> None:
        if self._chunks and len(self._chunks[-1]) < 4_096:
            self._chunks[-1] += text
        else:
            self._chunks.append(text)
        self._end += len(text)
        while (excess := self._end - self._start - OUTPUT_CHARS_MAX) > 0:
            oldest = self._chunks.popleft()
            if len(oldest) > excess:
                self._chunks.appendleft(oldest[excess:])
            self._start += min(excess, len(oldest))
        self._changed.set()

    def read(self, cursor: int = 0) -> TaskOutput:
        if not 0 <= cursor <= self._end:
            cursor = 0  # It is from before a restart, when the task began its output again.
        wanted = self._end - max(cursor, self._start)
        newest: list[str] = []
        for chunk in reversed(list(self._chunks)):
            if wanted <= 0:
                break
            newest.append(chunk[-wanted:])
            wanted -= len(chunk)
        return TaskOutput("".join(reversed(newest)), self._end, max(self._start - cursor, 0))

    def close(self) -> None:
        self.closed = True
        self._changed.set()

    async def wait_past(self, cursor: int) -> None:
        """Wait until there is output after `cursor`, or will be no more."""
        while self._end == cursor and not self.closed:
            self._changed.clear()
            await self._changed.wait()
