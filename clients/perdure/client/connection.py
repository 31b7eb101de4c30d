"""Calls and streams that outlast a daemon: the one place that retries."""

import asyncio
import random
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from typing import Any, ParamSpec, TypeVar

import grpc

from perdure.client.discovery import Discovery
from perdure.client.errors import ClosedError, UnreachableError, is_transient, translate
from perdure.client.link import Link, Tls, caller_metadata, open_channel
from perdure.kernel import RefusedError, User
from perdure.kernel.internal import IdleTimeout, clean_text

CALL_TIMEOUT_S = 60.0

_BACKOFF_FIRST_S = 0.05
_BACKOFF_MAX_S = 1.0

_P = ParamSpec("_P")
_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class Connection:
    """The way to whichever replica answers. `Client` describes the settings."""

    def __init__(
        self,
        discovery: Discovery,
        tls: Tls | None,
        patience_s: float,
        silence_s: float,
        on_connection: Callable[[bool], object] | None,
        user: User | None = None,
    ) -> None:
        self._user = user
        self.online = True
        self._discovery = discovery
        self._tls = tls
        self._patience_s = patience_s
        self._silence_s = silence_s
        self._on_connection = on_connection
        self._link: Link | None = None
        self._retired: set[Link] = set()
        self.links_failed = 0
        self._ever_reached = False
        self._closed = False

    @property
    def address(self) -> str:
        return (self._link.endpoint if self._link else self._discovery.endpoint(self.links_failed)).address

    async def call(
        self,
        method: "Callable[[Link], grpc.aio.UnaryUnaryMultiCallable[_Request, _Response]]",
        request: _Request,
        *,
        repeatable: bool = True,
        timeout_s: float = CALL_TIMEOUT_S,
    ) -> _Response:
        """Call until there is a reply. One that is not `repeatable` is never sent twice."""
        outage = _Outage()
        while True:
            link, sent = self._acquire(), False
            try:
                sent = await self._reach(link)
                response = await method(link)(request, metadata=link.metadata(), timeout=timeout_s)
                self._set_online(True)
                return response
            except (grpc.aio.AioRpcError, TimeoutError) as error:
                cause = self._give_up_link(link, error)
            finally:
                await self._release(link)
            if sent and not repeatable:
                raise UnreachableError(
                    f"Lost the daemon at {link.endpoint.address} during a call that is not safe to repeat "
                    f"({cause}). Check whether it took effect."
                )
            await self._back_off(outage, link, cause)

    async def stream(
        self, start: Callable[[Link], Any], *, endless: bool = False
    ) -> AsyncGenerator[Any, None]:
        """Yield the responses of the call that `start` makes, and call it again whenever that one breaks.

        An `endless` stream has broken even if it ends cleanly.
        """
        outage, silence = _Outage(), IdleTimeout(self._silence_s)
        while True:
            link, call, answered = self._acquire(), None, False
            try:
                await self._reach(link)
                call = start(link)
                while True:
                    with silence:
                        response = await call.read()
                    if response is grpc.aio.EOF:
                        break
                    if not answered:
                        answered = True
                        outage.since = None
                        self._set_online(True)
                    yield response
                if not endless:
                    return
                cause = "it ended the stream"
            except (grpc.aio.AioRpcError, TimeoutError) as error:
                cause = self._give_up_link(link, error)
            finally:
                silence.close()
                if call is not None:
                    call.cancel()
                await self._release(link)
            await self._back_off(outage, link, cause)

    def blocking_channel(self, failures: int) -> tuple[grpc.Channel, tuple[tuple[str, str], ...]]:
        """A channel for another thread, and its calls' metadata. Each failure leads to another replica."""
        endpoint = self._discovery.endpoint(failures)
        return open_channel(grpc, endpoint, self._tls), caller_metadata(endpoint, self._user)

    async def close(self) -> None:
        self._closed = True
        links = [*self._retired, *filter(None, [self._link])]
        self._link = None
        self._retired.clear()
        for link in links:
            await link.channel.close()

    def _acquire(self) -> Link:
        if self._closed:
            raise ClosedError("This client is closed. Make a new one.")
        if self._link is None:
            self._link = Link(self._discovery.endpoint(self.links_failed), self._tls, self._user)
        self._link.users += 1
        return self._link

    async def _release(self, link: Link) -> None:
        link.users -= 1
        if not link.users and link in self._retired:
            self._retired.remove(link)
            await link.channel.close()

    async def _reach(self, link: Link) -> bool:
        # A call on a channel that could not connect fails at once, and is the only way to learn why.
        reached = await link.connect()
        self._ever_reached |= reached
        return reached

    def _give_up_link(self, link: Link, error: Exception) -> str:
        """Return the cause of a failure that is worth another try, and raise any other."""
        cause = "it is silent"
        if isinstance(error, grpc.aio.AioRpcError):
            if not is_transient(error):
                self._set_online(True)
                raise translate(error, link.endpoint.address, link.endpoint.token_source) from None
            cause = _plain_cause(error.details() or error.code().name)
        if link is self._link:
            self._link = None
            self._retired.add(link)
            self.links_failed += 1
        return cause

    async def _back_off(self, outage: "_Outage", link: Link, cause: str) -> None:
        address = link.endpoint.address
        outage.addresses[address] = None
        if not self._ever_reached:
            outage.failures += 1
            if outage.failures < self._discovery.replicas:
                return
            raise UnreachableError(
                f"Cannot reach a daemon at {', '.join(outage.addresses)} ({cause}). "
                "Start one with `perdure serve`, or set PERDURE_SERVER to where one listens."
            )
        self._set_online(False)
        pause_s = outage.next_pause_s()
        if outage.length_s >= self._patience_s:
            raise UnreachableError(
                f"Lost the daemon at {address}, and it was not back within {self._patience_s:g} s ({cause}). "
                "Runs carry on once it is started again."
            )
        await asyncio.sleep(pause_s)

    def _set_online(self, online: bool) -> None:
        if online != self.online:
            self.online = online
            if self._on_connection:
                self._on_connection(online)


class _Outage:
    """One call's failures. `since` is when it last stopped getting through."""

    def __init__(self) -> None:
        self.since: float | None = None
        self.failures = 0
        self.addresses: dict[str, None] = {}
        self._pause_s = 0.0

    @property
    def length_s(self) -> float:
        return 0.0 if self.since is None else time.monotonic() - self.since

    def next_pause_s(self) -> float:
        if self.since is None:
            self.since, self._pause_s = time.monotonic(), _BACKOFF_FIRST_S
        else:
            self._pause_s = min(self._pause_s * 2, _BACKOFF_MAX_S)
        return self._pause_s * random.uniform(0.5, 1.0)


def build(message_class: Callable[_P, _Request], /, *args: _P.args, **fields: _P.kwargs) -> _Request:
    """Make a request. Text is cleaned as the kernel cleans it, and a number that cannot fit is refused."""
    make: Callable[..., _Request] = message_class
    try:
        return make(*args, **{name: clean_text(v) if isinstance(v, str) else v for name, v in fields.items()})
    except ValueError as error:
        raise RefusedError("invalid", str(error)) from None


def command_id_or_new(command_id: str | None) -> str:
    return command_id or uuid.uuid4().hex


def session_or_new(session: str | None, command_id: str) -> str:
    """A new session's id follows from the command's, so that no retry can make a second session."""
    return session or "s-" + uuid.uuid5(uuid.NAMESPACE_OID, clean_text(command_id)).hex[-16:]


def _plain_cause(details: str) -> str:
    if "Connection refused" in details:
        return "connection refused"
    if "errors resolving" in details or "DNS resolution failed" in details:
        return "no such host"
    cause = details.rpartition("last error: ")[2].removeprefix("UNKNOWN: ").removeprefix("UNAVAILABLE: ")
    if "handshake" in cause.lower() or cause != details:
        return f"{cause}; PERDURE_TLS and PERDURE_TLS_CA must match the daemon"
    return cause
