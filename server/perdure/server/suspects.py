"""Finding the session that keeps killing its daemon, without blaming those that died beside it.

Every session on a daemon counts its death, so after a few deaths they are resumed apart: first some at
a time, then singly. Only the culprit's count goes on rising.
"""

import time
from collections.abc import Iterator

from perdure.storage.lease import Lease

TAKEOVERS_TRUSTED = 2
TAKEOVERS_MAX = 5
"""A session whose owner dies more often than this with no progress between is taken to be the cause."""

_AT_ONCE = {TAKEOVERS_TRUSTED + 1: 16, None: 1}  # By the most takeovers that such a session may have.
_TRIAL_S = 10.0  # So that one long tool does not keep the others waiting.


class Suspects:
    """The suspects that this replica is trying. A trial ends with progress, a release or time."""

    def __init__(self) -> None:
        self._until: dict[Lease, float] = {}

    def add(self, lease: Lease) -> None:
        if lease.takeovers > TAKEOVERS_TRUSTED:
            self._until[lease] = time.monotonic() + _TRIAL_S

    def on_trial(self) -> list[Lease]:
        now = time.monotonic()
        self._until = {
            lease: end for lease, end in self._until.items() if lease.takeovers and lease.epoch and end > now
        }
        return list(self._until)

    def vacancies(self) -> Iterator[tuple[int | None, int]]:
        """The most takeovers, and how many such sessions may be claimed now. Claim between items."""
        for takeovers_max, at_once in _AT_ONCE.items():
            tried = self.on_trial()
            if all(lease.takeovers in _AT_ONCE for lease in tried) and len(tried) < at_once:
                yield takeovers_max, at_once - len(tried)
