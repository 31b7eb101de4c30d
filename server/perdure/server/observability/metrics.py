"""The daemon's own metrics. Gauges are read only when a collector asks."""

import asyncio
import functools
import math
import threading
import time
from collections.abc import Iterable

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from perdure.kernel.internal import stuck_threads
from perdure.server import failures
from perdure.server.api.services import Backend
from perdure.server.observability.pools import POOL_GAUGES, read_pools
from perdure.storage import StorageError
from perdure.storage.queries.listings import counts
from perdure.storage.queries.schedules import count_overdue

# Those under `cluster` come from the database, so every replica reports the same.
_GAUGES = {
    "perdure.sessions.owned": ("{session}", "Sessions that this replica is running."),
    "perdure.sessions.capacity": ("{session}", "The most that this replica will run at once."),
    "perdure.viewers": ("{stream}", "Streams that are watching a session on this replica."),
    "perdure.viewer.lag": ("{event}", "How far the slowest viewer is behind its session."),
    "perdure.viewer.memory": ("By", "What viewers and inbox watchers hold, of viewer_bytes."),
    "perdure.tools.stuck": ("{thread}", "Threads that run on after their timeout or cancel."),
    "perdure.data_folder.free": ("By", "Free space in the data folder."),
    "perdure.database.up": ("", "1 while the database answers and takes writes."),
    "perdure.cluster.sessions.active": ("{session}", "Sessions with a run under way."),
    "perdure.cluster.sessions.waiting": ("{session}", "Sessions that wait for a person, a time or a signal."),
    "perdure.cluster.sessions.unclaimed": ("{session}", "Sessions that are due and have no live owner."),
    "perdure.cluster.sessions.stuck": ("{session}", "Sessions with work that no replica can do."),
    "perdure.cluster.approvals.pending": ("{request}", "Approvals and questions that wait for a person."),
    "perdure.cluster.approvals.oldest_age": ("s", "How long the oldest of them has waited."),
    "perdure.cluster.webhooks.queued": ("{message}", "Webhook messages that are yet to be delivered."),
    "perdure.cluster.schedules.overdue": ("{schedule}", "Schedules that have been due for over a minute."),
    "perdure.cluster.replicas": ("{replica}", "Replicas with a live lease."),
}
_Reading = dict[str, float | dict[str, float]]  # A gauge has one value, or one for each pool.
_COMMIT_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_BATCH_SIZES = tuple(2**step for step in range(11))
_READING_LASTS_S = 0.5  # Long enough for one collection to ask for every gauge.
_DATABASE_TIMEOUT_S = 1.0
_LOOP_TIMEOUT_S = 3.0


def _observe_failures(options: CallbackOptions) -> Iterable[Observation]:
    return [Observation(count, {"perdure.activity": name}) for name, count in list(failures.counts.items())]


class DaemonMetrics:
    def __init__(self, meter: Meter, backend: Backend) -> None:
        self._backend = backend
        self._database = backend.runtime.replica.database
        self._loop = asyncio.get_running_loop()
        self._reading: _Reading = {}
        self._read_at = -math.inf
        self._one_reader = threading.Lock()
        for name, (unit, about) in (_GAUGES | POOL_GAUGES).items():
            meter.create_observable_gauge(name, [functools.partial(self._observe, name)], unit, about)

        self._commit_seconds = meter.create_histogram(
            "perdure.commit.duration",
            "s",
            "One statement that commits a batch of appends.",
            explicit_bucket_boundaries_advisory=_COMMIT_SECONDS,
        )
        self._batch_size = meter.create_histogram(
            "perdure.commit.batch_size",
            "{append}",
            "The appends that shared one statement.",
            explicit_bucket_boundaries_advisory=_BATCH_SIZES,
        )
        self._database.on_batch.append(self._on_batch)

        takeovers = meter.create_counter("perdure.takeovers", "{session}", "Taken from a replica that died.")
        takeovers.add(0)  # Or Prometheus would not see the first ones as an increase.
        backend.runtime.on_takeover.append(lambda key: takeovers.add(1))

        errors = meter.create_counter(
            "perdure.database.errors", "{error}", "Statements that failed or stalled."
        )
        errors.add(0, {"perdure.activity": "commits"})
        self._database.health.on_error.append(lambda job: errors.add(1, {"perdure.activity": job}))

        about = "Errors in background work, which is tried again."
        meter.create_observable_counter("perdure.failures", [_observe_failures], "{error}", about)

    def _on_batch(self, writes: int, events: int, seconds: float) -> None:
        self._commit_seconds.record(seconds)
        self._batch_size.record(writes)

    def _observe(self, name: str, options: CallbackOptions) -> Iterable[Observation]:
        """Runs in an exporter's thread. What cannot be read is left out, never reported stale."""
        with self._one_reader:
            if time.monotonic() > self._read_at + _READING_LASTS_S:
                self._reading = {}
                if self._loop.is_running():
                    reading = asyncio.run_coroutine_threadsafe(self._read(), self._loop)
                    with failures.reported("reading metrics", TimeoutError):
                        self._reading = reading.result(_LOOP_TIMEOUT_S)
                self._read_at = time.monotonic()
            value = self._reading.get(name, {})
        if isinstance(value, dict):
            return [Observation(each, {"perdure.pool": pool}) for pool, each in value.items()]
        return [Observation(value)]

    async def _read(self) -> _Reading:
        viewers = self._backend.feeds.viewers
        lags = (viewer.feed.head - viewer.cursor for viewer in viewers if viewer.cursor is not None)
        reading: _Reading = {
            "perdure.sessions.owned": self._backend.runtime.owned,
            "perdure.sessions.capacity": self._backend.access.config.server.max_sessions,
            "perdure.viewers": len(viewers),
            "perdure.viewer.lag": max([0, *lags]),
            "perdure.viewer.memory": self._backend.feeds.memory.held,
            "perdure.tools.stuck": stuck_threads.total(),
        }
        if (free_bytes := self._backend.folder.free_bytes) is not None:
            reading["perdure.data_folder.free"] = free_bytes
        try:
            async with asyncio.timeout(_DATABASE_TIMEOUT_S):
                cluster, overdue = await counts(self._database), await count_overdue(self._database)
                reading |= await read_pools(self._database, self._backend.runtime.agents)
        except (StorageError, TimeoutError):
            return reading | {"perdure.database.up": 0}
        return reading | {
            "perdure.database.up": int(self._database.healthy),
            "perdure.cluster.sessions.active": cluster.running + cluster.stopping,
            "perdure.cluster.sessions.waiting": cluster.waiting,
            "perdure.cluster.sessions.unclaimed": cluster.unclaimed,
            "perdure.cluster.sessions.stuck": cluster.stuck,
            "perdure.cluster.approvals.pending": cluster.pending_requests,
            "perdure.cluster.approvals.oldest_age": cluster.oldest_request_age_s,
            "perdure.cluster.webhooks.queued": cluster.outbox,
            "perdure.cluster.schedules.overdue": overdue,
            "perdure.cluster.replicas": cluster.replicas,
        }
