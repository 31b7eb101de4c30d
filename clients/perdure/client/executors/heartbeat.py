"""An executor's sign of life, on a thread and a connection of its own so that no tool can hold it up."""

import logging
import threading
import time
from collections.abc import Callable

from perdure.client.connection import Connection
from perdure.v1 import executors_pb2 as pb
from perdure.v1.executors_pb2_grpc import ExecutorServiceStub

_TRUSTED_SHARE = 0.9  # Of the time to live. The rest allows for clocks that run at different rates.

logger = logging.getLogger(__name__)


class Heartbeat:
    """Repeats `request` until it is stopped or expelled. `on_reply` is also told when that one was sent."""

    def __init__(
        self,
        connection: Connection,
        request: pb.HeartbeatRequest,
        ttl_s: float,
        joined_at: float,
        on_reply: Callable[[pb.HeartbeatResponse, float], object],
    ) -> None:
        self.request, self.ttl_s = request, ttl_s
        self.expelled = False
        self._valid_until = joined_at + ttl_s * _TRUSTED_SHARE
        self._connection, self._on_reply = connection, on_reply
        self._stopped = threading.Event()
        threading.Thread(target=self._beat, name="perdure-heartbeat", daemon=True).start()

    @property
    def valid(self) -> bool:
        """Whether it is sure that no daemon has given up on its calls."""
        return not self.expelled and time.monotonic() < self._valid_until

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> None:
        failures = first = self._connection.links_failed  # It begins where the executor has just joined.
        while not (self._stopped.is_set() or self.expelled):
            try:
                channel, metadata = self._connection.blocking_channel(failures)
                with channel:
                    self._beat_on(ExecutorServiceStub(channel), metadata, at_once=failures > first)
            except Exception as error:  # The executor's other calls fail too, and they say why.
                logger.debug("a heartbeat failed: %s", error)
                failures += 1
                self._stopped.wait(self.ttl_s / 20)

    def _beat_on(
        self, stub: ExecutorServiceStub, metadata: tuple[tuple[str, str], ...], at_once: bool
    ) -> None:
        while not (self.expelled or self._stopped.wait(0 if at_once else min(self.ttl_s / 5, 1.0))):
            sent_at, at_once = time.monotonic(), False
            reply = stub.Heartbeat(self.request, metadata=metadata, timeout=self.ttl_s / 3)
            self.expelled, self.ttl_s = reply.expelled, reply.ttl_s
            self._valid_until = sent_at + reply.ttl_s * _TRUSTED_SHARE
            if not self._stopped.is_set():
                self._on_reply(reply, sent_at)
