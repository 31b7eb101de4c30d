"""File descriptors whose closing tells others that this process has died.

Close-on-exec keeps them from programs that we start. A fork without exec (a tool that uses
multiprocessing) would still hold them open after our death, so they are closed there too.
"""

import os

_held: set[int] = set()


def hold(descriptor: int) -> int:
    """Keep `descriptor` out of forked copies of this process, and return it."""
    _held.add(descriptor)
    return descriptor


def is_held(descriptor: int) -> bool:
    """False in a forked child, where the number may by now be another file's."""
    return descriptor in _held


def release(descriptor: int) -> None:
    """Close a descriptor given to `hold`, unless a fork has closed it already."""
    if descriptor in _held:
        _held.remove(descriptor)
        os.close(descriptor)


def _release_all() -> None:
    for descriptor in list(_held):
        release(descriptor)


os.register_at_fork(after_in_child=_release_all)
