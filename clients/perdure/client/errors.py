"""What a call to the daemon can raise, besides the kernel's `RefusedError`."""

import typing
from collections.abc import Mapping

import grpc

from perdure.kernel import AgentError, RefusalCode, RefusedError as RefusedError

_Code = grpc.StatusCode
_TRANSIENT = (_Code.UNAVAILABLE, _Code.CANCELLED, _Code.DEADLINE_EXCEEDED)
# gRPC reports some broken connections as INTERNAL or UNKNOWN, and only its words tell them apart.
_BROKEN = ("RST_STREAM", "Stream removed", "Internal error from Core")
_REFUSALS: dict[grpc.StatusCode, RefusalCode] = {
    _Code.INVALID_ARGUMENT: "invalid",
    _Code.NOT_FOUND: "not_found",
    _Code.PERMISSION_DENIED: "forbidden",
    _Code.RESOURCE_EXHAUSTED: "limit",
    _Code.FAILED_PRECONDITION: "state",
}


class ClientError(AgentError):
    """The client is set up wrongly or the daemon failed. The message gives the cause and the remedy."""


class ClosedError(ClientError):
    """The client has been closed."""


class UnreachableError(ClientError):
    """No daemon answered at first, or none came back in time. A command may or may not have applied."""


class UnauthenticatedError(ClientError):
    """The daemon was given no token, or one that it does not accept."""


class TooManyAttemptsError(UnauthenticatedError):
    """The token is not accepted, and the daemon is being sent more bad ones than its limit allows."""


class LostEventsError(ClientError):
    """A stream has shown events that the log no longer has. Read the session again from its start."""


def refusal(reason: str, message: str, details: Mapping[str, str]) -> RefusedError:
    """The kernel's error for an `ErrorInfo` reason. One from a newer version counts as `state`."""
    code = next((code for code in typing.get_args(RefusalCode) if code == reason.lower()), "state")
    error = RefusedError(typing.cast(RefusalCode, code), message)
    error.details.update(details)
    return error


def is_transient(error: grpc.aio.AioRpcError) -> bool:
    """Whether the same call may succeed later, or on another replica."""
    vague = error.code() in (_Code.INTERNAL, _Code.UNKNOWN)
    return error.code() in _TRANSIENT or (vague and any(sign in (error.details() or "") for sign in _BROKEN))


def is_over_rate(error: RefusedError) -> bool:
    """Whether the caller only called too often, so that the same call may succeed in a moment."""
    return error.details.get("limit") == "requests_per_s"


def translate(error: grpc.aio.AioRpcError, address: str, token_source: str) -> AgentError:
    """The error to raise for a status that no retry will change."""
    from google.rpc import error_details_pb2, status_pb2  # type: ignore[import-untyped,unused-ignore]

    message = error.details() or error.code().name
    if error.code() is _Code.UNAUTHENTICATED and ("has expired" in message or message.startswith("the JWT")):
        return UnauthenticatedError(f"The daemon at {address} says that {message}.")
    if error.code() is _Code.UNAUTHENTICATED:
        cause = f"does not accept the token from {token_source}" if token_source else "needs a token"
        return UnauthenticatedError(
            f"The daemon at {address} {cause}. Set PERDURE_TOKEN to its admin token, "
            "or to one from `perdure token create`."
        )
    if error.code() is _Code.DATA_LOSS:
        return LostEventsError(f"{message[:1].upper()}{message[1:]}.")
    for packed in (error.trailing_metadata() or grpc.aio.Metadata()).get_all("grpc-status-details-bin"):
        for detail in status_pb2.Status.FromString(packed).details:
            if detail.Unpack(info := error_details_pb2.ErrorInfo()) and info.domain == "perdure":
                if info.metadata.get("limit") == "bad_credentials_per_s":
                    return TooManyAttemptsError(f"The daemon at {address} says that {message}.")
                return refusal(info.reason, message, info.metadata)
    if code := _REFUSALS.get(error.code()):
        return RefusedError(code, message)
    if error.code() is _Code.UNIMPLEMENTED:
        return ClientError(f"The server at {address} lacks this call. Check that it is a current perdure.")
    return ClientError(f"The daemon at {address} failed: {message.rstrip('.')}. Its log says more.")
