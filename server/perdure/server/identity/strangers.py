"""The limit on bad credentials.

Addresses are no use for it, since the web port or a proxy makes everyone's calls from one. So nobody is
turned away before their credential is checked. Instead all secrets that are new to this replica share one
query at a time, and past the rate a bad one is answered late.
"""

import asyncio
import time
from collections.abc import Collection

from perdure.kernel import RefusedError
from perdure.server.failures import reported, warn_now_and_then
from perdure.storage import Database, DatabaseUnavailableError, StorageError
from perdure.storage.queries.sign_ins import find_credentials

_BURST_S = 10
_HOLD_S = 1.0
_HELD_MAX = 1000
_QUERY_GAP_S = 0.1
_QUERY_TIMEOUT_S = 30.0
_DIGESTS_MAX = 20_000


class Strangers:
    def __init__(self, database: Database, rate: int) -> None:
        self.rate = rate
        self._database = database
        self._spent = self._spent_at = 0.0
        self._held = 0
        self._digests: set[bytes] = set()
        self._next_query: asyncio.Task[set[bytes] | None] | None = None
        self._turn = asyncio.Lock()

    async def any_is_stored(self, digests: Collection[bytes]) -> bool:
        """Whether one of them is that of a token or a sign-in."""
        stored = None
        if len(self._digests) < _DIGESTS_MAX:
            self._digests.update(digests)
            self._next_query = self._next_query or asyncio.create_task(self._query())
            stored = await asyncio.shield(self._next_query)
        if stored is None:
            raise DatabaseUnavailableError("the token cannot be checked now; try again")
        return not stored.isdisjoint(digests)

    async def count(self) -> None:
        """Count one bad credential. Past the rate, wait and then refuse it as over the limit."""
        if self._has_room():
            self._spent += 1
            return
        warn_now_and_then("calls with bad credentials are over the limit", bad_credentials_per_s=self.rate)
        if self._held < _HELD_MAX:
            self._held += 1
            try:
                await asyncio.sleep(_HOLD_S)
            finally:
                self._held -= 1
        problem = f"over {self.rate} calls a second have had a credential that is not valid, as this one has"
        limit = "bad_credentials_per_s"
        raise RefusedError("limit", f"{problem}; that is the limit {limit}", limit=limit)

    def _has_room(self) -> bool:
        now = time.monotonic()
        self._spent, self._spent_at = max(self._spent - (now - self._spent_at) * self.rate, 0), now
        return self._spent + 1 <= self.rate * _BURST_S

    async def _query(self) -> set[bytes] | None:
        async with self._turn:
            if self._held or not self._has_room():
                await asyncio.sleep(_QUERY_GAP_S)
            digests, self._digests, self._next_query = self._digests, set(), None
            with reported("looking up new tokens", StorageError, TimeoutError):
                async with asyncio.timeout(_QUERY_TIMEOUT_S):
                    return await find_credentials(self._database, digests)
        return None
