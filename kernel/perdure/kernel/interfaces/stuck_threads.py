"""Threads that outlive the wait for them. One cannot be killed, so the bound is kept by starting no more."""

import logging
import threading
from collections import Counter
from typing import NamedTuple

from perdure.kernel.types.errors import ToolError

STUCK_PER_TOOL_MAX = 100
STUCK_IN_ALL_MAX = 1_000
"""From here on, a tool is refused if it has even one stuck thread."""

logger = logging.getLogger(__name__)


class Work(NamedTuple):
    """What a thread runs. Tenants are counted apart, so that one cannot use up a tool for another."""

    tenant: str
    name: str


_stuck = Counter[Work]()
_lock = threading.Lock()


def total() -> int:
    with _lock:
        return _stuck.total()


def check_room(work: Work) -> None:
    count = _stuck[work]
    if count >= STUCK_PER_TOOL_MAX or (count and total() >= STUCK_IN_ALL_MAX):
        raise ToolError(
            f"{work.name} was not run, because {count} earlier calls of it have never returned. "
            "It can run again when they do, or after a restart."
        )


def add(work: Work) -> None:
    count = _change(work, 1)
    if count == STUCK_PER_TOOL_MAX:
        logger.error("%s has %d stuck threads, so tenant %r cannot call it", work.name, count, work.tenant)
    elif count in (1, 10):
        logger.warning("%s runs on after a timeout or a cancel, in %d threads", work.name, count)


def remove(work: Work) -> None:
    _change(work, -1)


def _change(work: Work, by: int) -> int:
    with _lock:
        count = _stuck[work] = _stuck[work] + by
        if not count:
            del _stuck[work]
    return count
