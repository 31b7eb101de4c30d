"""The one door that every call comes through: token, role, limits, and errors as gRPC statuses.

Handlers are built from the service descriptors, so an RPC with no method or no role fails at start.
"""

import asyncio
import contextlib
import functools
import re
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc
import structlog
from google.protobuf import any_pb2, message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from perdure.kernel import RefusalCode, RefusedError
from perdure.kernel.internal import shorten
from perdure.machine import SetupError
from perdure.server.access import Access, Caller, Role, UnauthenticatedError
from perdure.server.api.checks import check_id, check_sizes, checked_traceparent
from perdure.server.sessions.hosted import Key
from perdure.server.streaming.viewers import LostEventsError
from perdure.storage import DatabaseUnavailableError
from perdure.storage.connection.health import Health

_F = TypeVar("_F", bound=Callable[..., Any])
_Code = grpc.StatusCode

_STATUS: dict[RefusalCode, grpc.StatusCode] = {
    "invalid": _Code.INVALID_ARGUMENT,
    "not_found": _Code.NOT_FOUND,
    "busy": _Code.FAILED_PRECONDITION,
    "answered": _Code.FAILED_PRECONDITION,
    "state": _Code.FAILED_PRECONDITION,
    "limit": _Code.RESOURCE_EXHAUSTED,
    "forbidden": _Code.PERMISSION_DENIED,
}
_UNARY_TIMEOUT_S = 30.0  # While the database is away, a caller is told to retry rather than left waiting.
_FIRST_WRITE_GRACE_S = 1.0
_MESSAGE_CHARS_MAX = 600  # It travels twice in headers, of which clients accept about 8 kB.

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Call:
    """What a service's method knows of its caller."""

    caller: Caller
    traceparent: str = ""

    @property
    def tenant(self) -> str:
        return self.caller.token.tenant

    @property
    def by(self) -> str:
        return self.caller.token.name

    def key(self, session: str) -> Key:
        """The only way from a request to a session, so it is always the caller's tenant's."""
        return self.tenant, check_id("session", session)

    def command_id(self, given: str) -> str:
        """Every command has an id, so that the daemon's own retries are safe too."""
        return given or secrets.token_hex(6)


def rpc(role: Role, *, timeout_s: float = _UNARY_TIMEOUT_S) -> Callable[[_F], _F]:
    """Mark a method as the handler of the RPC of its name, for callers who have `role`."""

    def mark(method: _F) -> _F:
        method.rpc = role, timeout_s  # type: ignore[attr-defined]
        return method

    return mark


def service_handler(
    descriptor: ServiceDescriptor, service: object, access: Access, health: Health
) -> grpc.GenericRpcHandler:
    handlers = {
        method.name: _method_handler(method, service, access, health) for method in descriptor.methods
    }
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)


def _method_handler(
    method: MethodDescriptor, service: object, access: Access, health: Health
) -> "grpc.RpcMethodHandler[Any, Any]":
    handle = getattr(service, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower())
    role, timeout_s = handle.rpc

    async def admit(request: Any, context: Any) -> Call:
        metadata = dict(context.invocation_metadata() or ())
        caller = await access.authenticate(metadata.get("authorization", ""))
        caller.require(role)
        access.charge(caller)
        if not method.client_streaming:
            check_sizes(request, access.config.limits)
        return Call(caller, _traceparent(metadata))

    async def serve(request: Any, context: Any) -> Any:
        try:
            return await (stream if method.server_streaming else unary)(request, context)
        except grpc.aio.AbortError as abort:
            # gRPC keeps it in a reference cycle, where its frames would keep a large request in memory.
            del request
            abort.__context__ = None
            raise abort.with_traceback(None) from None

    async def unary(request: Any, context: Any) -> Any:
        async with _errors_as_status(context), health.guard(), asyncio.timeout(timeout_s):
            return await handle(request, await admit(request, context))

    async def stream(request: Any, context: Any) -> None:
        async with _errors_as_status(context), health.guard():
            call = await admit(request, context)
            async with _counted(call.caller, access), contextlib.aclosing(handle(request, call)) as responses:
                write = functools.partial(_write_first, context)
                async for response in responses:
                    await write(response)
                    write = context.write

    takes, gives = ("stream" if it else "unary" for it in (method.client_streaming, method.server_streaming))
    make: Callable[..., grpc.RpcMethodHandler[Any, Any]] = getattr(
        grpc, f"{takes}_{gives}_rpc_method_handler"
    )
    return make(serve, message_factory.GetMessageClass(method.input_type).FromString, _serialize)


async def _write_first(context: Any, response: Any) -> None:
    """Cut short while its headers go out, gRPC would send them again with the status, and fail."""
    writing = asyncio.ensure_future(context.write(response))
    try:
        await asyncio.shield(writing)
    except asyncio.CancelledError:
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_FIRST_WRITE_GRACE_S):
                await writing
        raise


def _traceparent(metadata: dict[str, str]) -> str:
    return checked_traceparent(metadata.get("traceparent", ""))


def _serialize(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


@contextlib.asynccontextmanager
async def _counted(caller: Caller, access: Access) -> AsyncIterator[None]:
    access.check_room_for_stream(caller)
    try:
        async with asyncio.timeout(caller.life_s) as scope:
            caller.streams.add(scope)
            try:
                yield
            finally:
                caller.streams.discard(scope)
    except TimeoutError:
        caller.check_expiry()
        if caller.revoked:
            raise UnauthenticatedError("the token was revoked") from None
        raise DatabaseUnavailableError("this daemon is stopping; reconnect from your cursor") from None


@contextlib.asynccontextmanager
async def _errors_as_status(context: Any) -> AsyncIterator[None]:
    reason, details = "", {}
    try:
        yield
        return
    except RefusedError as refusal:
        code, message, reason, details = _STATUS[refusal.code], str(refusal), refusal.code, refusal.details
    except SetupError as error:  # Such as a sandbox that this machine cannot run.
        code, message, reason = _Code.FAILED_PRECONDITION, str(error), "state"
    except UnauthenticatedError as error:
        code, message = _Code.UNAUTHENTICATED, str(error)
    except LostEventsError as error:
        code, message = _Code.DATA_LOSS, str(error)
    except DatabaseUnavailableError as error:
        code, message = _Code.UNAVAILABLE, str(error)
    except TimeoutError:
        code, message = _Code.UNAVAILABLE, "the database is not answering; try again with the same command id"
    except grpc.aio.InternalError:  # A write failed, as the client has gone. gRPC would log a traceback.
        raise asyncio.CancelledError from None
    except grpc.aio.BaseError:
        raise
    except Exception:
        traceparent = _traceparent(dict(context.invocation_metadata() or ()))
        log.exception("call failed", **({"trace_id": traceparent[3:35]} if traceparent else {}))
        code, message = _Code.INTERNAL, "the daemon failed to handle this call; its log has the cause"
    message = shorten(message, _MESSAGE_CHARS_MAX)
    detail = any_pb2.Any()
    detail.Pack(
        error_details_pb2.ErrorInfo(reason=reason.upper() or code.name, domain="perdure", metadata=details)
    )
    # Clients take an ErrorInfo on a lasting error for a refusal, which would say that nothing was applied.
    is_failure = code in (_Code.INTERNAL, _Code.DATA_LOSS)
    status = status_pb2.Status(code=code.value[0], message=message, details=[] if is_failure else [detail])
    await context.abort(code, message, (("grpc-status-details-bin", status.SerializeToString()),))
