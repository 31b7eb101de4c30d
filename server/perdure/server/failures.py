"""Errors that the daemon carries on after. Each is counted, and logged without flooding the log."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator

from perdure.kernel.internal import describe
from perdure.machine.logs import get_logger
from perdure.storage import DatabaseUnavailableError

_LOG_GAP_S = 60.0

log = get_logger()

counts = Counter[str]()
"""Failures by activity, since the process started."""

_logged_at: dict[str, float] = {}


@contextlib.contextmanager
def reported(activity: str, *kinds: type[Exception]) -> Iterator[None]:
    """Carry on after these errors, in work that will be tried again. `activity` is a metric's label."""
    counts.setdefault(activity, 0)  # Or Prometheus would not see the first failure as an increase.
    try:
        yield
    except kinds as error:
        counts[activity] += 1
        if not isinstance(error, DatabaseUnavailableError):  # An outage is logged once, where it is found.
            warn_now_and_then(f"{activity} failed", problem=describe(error), times=counts[activity])


def warn_now_and_then(message: str, **fields: object) -> None:
    """Log a fixed message at most once a minute."""
    now = time.monotonic()
    if now > _logged_at.get(message, -math.inf) + _LOG_GAP_S:
        _logged_at[message] = now
        log.warning(message, **fields)
