"""The one door that every call comes through: token, role, limits, and errors as gRPC statuses.

Handlers are built from the service descriptors, so an RPC with no method or no role fails at start.
"""

import asyncio
import contextlib
import functools
import re
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf import any_pb2, message_factory
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2

from perdure.kernel import RefusalCode, RefusedError
from perdure.kernel.internal import shorten
from perdure.machine import SetupError
from perdure.machine.logs import get_logger
from perdure.server.access import Access, Caller, Role
from perdure.server.api.call import Call as Call
from perdure.server.api.checks import check_sizes, checked_traceparent
from perdure.server.api.customer_view import VIEWS
from perdure.server.identity.errors import UnauthenticatedError
from perdure.server.streaming.viewers import LostEventsError
from perdure.storage import Database, DatabaseUnavailableError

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
# The console makes these with its own token for whoever asks, who must not be able to use up its rate.
_MADE_FOR_STRANGERS = ("ListIssuers", "BeginSignIn", "FinishSignIn")

log = get_logger()


def rpc(
    role: Role, *, timeout_s: float = _UNARY_TIMEOUT_S, confines: bool = False, for_workers: bool = False
) -> Callable[[_F], _F]:
    """Mark a method as the handler of the RPC of its name, for callers who have `role`.

    A confined caller's request must name a session that they reach, unless the method `confines` them itself.
    If it is also `for_workers`, a request that names a pool needs the role `work` for that pool instead.
    """

    def mark(method: _F) -> _F:
        method.rpc = role, timeout_s, confines, for_workers  # type: ignore[attr-defined]
        return method

    return mark


def service_handler(
    descriptor: ServiceDescriptor, service: object, access: Access, database: Database
) -> grpc.GenericRpcHandler:
    handlers = {
        method.name: _method_handler(method, service, access, database) for method in descriptor.methods
    }
    return grpc.method_handlers_generic_handler(descriptor.full_name, handlers)


def _method_handler(
    method: MethodDescriptor, service: object, access: Access, database: Database
) -> "grpc.RpcMethodHandler[Any, Any]":
    handle = getattr(service, re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).lower())
    role, timeout_s, confines, for_workers = handle.rpc
    response_class, health = message_factory.GetMessageClass(method.output_type), database.health

    async def admit(request: Any, context: Any) -> Call:
        metadata = dict(context.invocation_metadata() or ())
        caller = await access.authenticate(metadata.get("authorization", ""))
        # A busy worker must not be taken for dead.
        if method.name not in _MADE_FOR_STRANGERS and not (method.name == "Heartbeat" and caller.has("work")):
            access.charge(caller)
        call = _call_of(caller, metadata, access, database)
        if caller.only_chats and method.name not in VIEWS:
            raise RefusedError("forbidden", f"the role 'chat' may not call {method.name}")
        if for_workers and request.pool:
            call.require_pool(request.pool)
        else:
            call.require(role)
        if not method.client_streaming:
            check_sizes(request, access.config.limits)
        if call.is_confined:
            await _confine(request, call, must_name_session=not confines)
        return call

    def shown(response: Any, call: Call) -> Any:
        if call.caller.only_chats:
            response = response_class.FromString(_serialize(response))  # A copy: others may share it.
            VIEWS[method.name](response, call.by)
        return response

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
            call = await admit(request, context)
            return shown(await handle(request, call), call)

    async def stream(request: Any, context: Any) -> None:
        async with _errors_as_status(context), health.guard():
            call = await admit(request, context)
            async with _counted(call.caller, access), contextlib.aclosing(handle(request, call)) as responses:
                write = functools.partial(_write_first, context)
                async for response in responses:
                    await write(shown(response, call))
                    write = context.write

    takes, gives = ("stream" if it else "unary" for it in (method.client_streaming, method.server_streaming))
    make: Callable[..., grpc.RpcMethodHandler[Any, Any]] = getattr(
        grpc, f"{takes}_{gives}_rpc_method_handler"
    )
    return make(serve, message_factory.GetMessageClass(method.input_type).FromString, _serialize)


def _call_of(caller: Caller, metadata: dict[str, str], access: Access, database: Database) -> Call:
    token = caller.token
    if (named := metadata.get("perdure-user")) is not None:
        if caller.user or caller.only_chats:
            raise RefusedError("forbidden", "only a backend's token can act for a user")
        user = access.user_named(unquote(named), unquote(metadata.get("perdure-issuer", "")), token.tenant)
        return Call(caller, database, _traceparent(metadata), user, acts_for_user=True)
    if caller.only_chats:  # A customer does not choose which runs are traced.
        return Call(caller, database, user=caller.user or access.user_named(token.name, "", token.tenant))
    return Call(caller, database, _traceparent(metadata), caller.user)


async def _confine(request: Any, call: Call, *, must_name_session: bool) -> None:
    """Put the sessions that a request names through `Call.admit`."""
    for name in ("session", "into"):
        if given := getattr(request, name, ""):
            setattr(request, name, await call.admit(given))
    if must_name_session and not getattr(request, "session", ""):
        limit = "one user's sessions" if call.owner else f"the agents {', '.join(call.agents)}"
        raise RefusedError("forbidden", f"this caller reaches only {limit}, and this call names no session")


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
    try:
        async with asyncio.timeout(caller.life_s) as scope:
            with access.streaming(caller, scope):
                yield
    except TimeoutError:
        caller.check_expiry()
        if caller.revoked:
            raise UnauthenticatedError("the token was revoked") from None
        raise DatabaseUnavailableError(
            "this daemon is stopping or reloading; reconnect from your cursor"
        ) from None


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
