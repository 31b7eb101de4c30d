"""One bound on the memory that all viewers and inbox watchers hold together.

gRPC cannot take back a frame that its client does not read, so the bound is kept before a frame is made.
The first quarter goes to large frames, which make catching up quick. After that, frames are small or hold
a single event. Once a tenant has used up its share, its large events wait, and small ones still flow.
"""

import asyncio
from collections import Counter

from perdure.server.failures import warn_now_and_then

FRAME_BYTES_MAX = 1_000_000
SMALL_FRAME_BYTES = 16_000  # Any stream may hold this much, uncounted.
_COPIES = 3  # A frame's parts, the message made of them, and gRPC's own.
_STREAMS_AT_FULL_SIZE = 4  # Frames shrink once the first quarter has no room for this many.
_HELD_PER_FREE_BYTE = 3  # So one tenant leaves a quarter for the others.
_ROOM_POLL_S = 0.25


def size_in_chunks(size: int, chunk_size: int) -> int:
    """The size of a frame that takes as much memory as these bytes do while they are sent in chunks."""
    return size // _COPIES + min(size, chunk_size)


class ViewerMemory:
    def __init__(self, bytes_max: int) -> None:
        self.bytes_max = bytes_max
        self.held = 0
        self.held_by_tenant = Counter[str]()


class Account:
    """What one stream holds of the whole."""

    def __init__(self, memory: ViewerMemory, tenant: str) -> None:
        self._memory = memory
        self._tenant = tenant
        self.held = 0

    @property
    def frame_bytes_max(self) -> int:
        """How large its next frame should be."""
        free = self._memory.bytes_max // 4 - self._memory.held + self.held
        return min(max(free // (_COPIES * _STREAMS_AT_FULL_SIZE), SMALL_FRAME_BYTES), FRAME_BYTES_MAX)

    def has_room_for(self, frame_bytes: int) -> bool:
        memory, more = self._memory, _COPIES * frame_bytes - self.held
        if frame_bytes <= SMALL_FRAME_BYTES or memory.held == self.held:  # Alone, any event must pass.
            return True
        free = memory.bytes_max - memory.held - more
        return memory.held_by_tenant[self._tenant] + more <= _HELD_PER_FREE_BYTE * free

    async def wait_for_room(self, frame_bytes: int, timeout_s: float) -> bool:
        """Return whether there is room, which another stream may take at the next `await`."""
        deadline = asyncio.get_running_loop().time() + timeout_s
        while not self.has_room_for(frame_bytes):
            warn_now_and_then(
                "large events wait, as viewers that do not read hold their tenant's share of viewer_bytes",
                tenant=self._tenant,
            )
            if asyncio.get_running_loop().time() > deadline:
                return False
            await asyncio.sleep(_ROOM_POLL_S)
        return True

    def hold(self, frame_bytes: int) -> None:
        """Say how much it now has queued and on its way. A stream that ends must say 0."""
        held = _COPIES * frame_bytes if frame_bytes > SMALL_FRAME_BYTES else 0
        if more := held - self.held:
            self.held = held
            self._memory.held += more
            self._memory.held_by_tenant[self._tenant] += more
