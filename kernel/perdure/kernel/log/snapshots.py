"""Opening a session: the fold of its log, from a cached snapshot where there is one."""

import dataclasses
import functools
import hashlib
import io
import logging
import pickle
import sys
from pathlib import Path
from typing import Any

from perdure.kernel.core import fold
from perdure.kernel.core.state import State
from perdure.kernel.interfaces.strategies import Checkpointer, SnapshotCache
from perdure.kernel.log.checkpointer import read_page, reads_pages

_FIRST_PAGE_EVENTS = 50  # A session that is new or shorter than this opens with one read.
_PAGE_EVENTS = 5_000
_FOLD_PACKAGES = ("types", "events", "core")

logger = logging.getLogger(__name__)


async def load_state(log: Checkpointer, session: str, up_to: int | None = None) -> tuple[State, int]:
    """Return the state at `up_to` or at the head, and how many events had to be folded to get it."""
    loaded, start, paged = State(), 0, reads_pages(log)
    if not paged or await _fold_page(log, session, loaded, _FIRST_PAGE_EVENTS, up_to):
        snapshot = await _load_snapshot(log, session)
        if snapshot and (up_to is None or snapshot.seq <= up_to):
            loaded, start = snapshot, snapshot.seq
        while await _fold_page(log, session, loaded, _PAGE_EVENTS if paged else sys.maxsize, up_to):
            pass
    return loaded, loaded.seq - start


async def _fold_page(log: Checkpointer, session: str, into: State, size: int, up_to: int | None) -> bool:
    """Fold up to `size` more events, and return whether there may be others."""
    wanted = size if up_to is None else min(size, up_to - into.seq)
    page = await read_page(log, session, into.seq, wanted) if wanted else ()
    for event in page:
        fold.apply(into, event)
    return len(page) == size


async def save_snapshot(cache: SnapshotCache, session: str, current: State) -> int:
    """Cache `current`, which must hold committed events only. Return its size in bytes."""
    data = pickle.dumps(current)
    try:
        await cache.save_snapshot(session, _fold_version(), current.seq, data)
    except Exception:
        logger.warning("could not save a snapshot of session %s", session, exc_info=True)
    return len(data)


async def _load_snapshot(log: Checkpointer, session: str) -> State | None:
    load = getattr(log, "load_snapshot", None)
    data = await load(session, _fold_version()) if load else None
    if data is None:
        return None
    try:
        loaded = _StateUnpickler(io.BytesIO(data)).load()
    except Exception:
        logger.warning("ignoring a damaged snapshot of session %s", session, exc_info=True)
        return None
    return loaded if isinstance(loaded, State) else None


@functools.cache
def _fold_version() -> str:
    """Changes with the fold's code, so that nobody has to remember to retire old snapshots."""
    digest = hashlib.sha256()
    for package in _FOLD_PACKAGES:
        for source in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


class _StateUnpickler(pickle.Unpickler):
    """Builds the kernel's dataclasses and nothing else, so stored bytes cannot run code."""

    def find_class(self, module_name: str, name: str) -> Any:
        is_ours = module_name.startswith(tuple(f"perdure.kernel.{package}." for package in _FOLD_PACKAGES))
        found = getattr(sys.modules.get(module_name), name, None) if is_ours else None
        if not dataclasses.is_dataclass(found):
            raise pickle.UnpicklingError(f"{module_name}.{name} has no place in a snapshot")
        return found
