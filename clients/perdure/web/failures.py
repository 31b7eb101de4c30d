"""A failed call to the daemon, as a code and as an HTTP status."""

from starlette.requests import ClientDisconnect

from perdure.client import (
    ClientError,
    RefusedError,
    TooManyAttemptsError,
    UnauthenticatedError,
    UnreachableError,
)

_STATUSES = {
    "invalid": 400,
    "forbidden": 403,
    "not_found": 404,
    "limit": 429,
    "daemon_failed": 502,
    "unreachable": 503,
}


def code_of(error: RefusedError | ClientError) -> str:
    match error:
        case RefusedError():
            return error.code
        case UnauthenticatedError():
            return "unauthenticated"
        case UnreachableError():
            return "unreachable"
    return "daemon_failed"


def status_of(error: RefusedError | ClientError) -> int:
    return _STATUSES.get(code_of(error), 409)


def refusal_of(error: RefusedError | ClientError | ClientDisconnect) -> tuple[int, str, str, dict[str, str]]:
    """The status, code, message and headers for a program that calls with a bearer token."""
    match error:
        case TooManyAttemptsError():
            message = "this token is not accepted, and too many calls have had one that is not"
            return 429, "limit", message, {"Retry-After": "1"}
        case UnauthenticatedError():
            message = "send a token that the daemon accepts, as `Authorization: Bearer TOKEN`"
            return 401, code_of(error), message, {"WWW-Authenticate": "Bearer"}
        case ClientDisconnect():
            return 400, "invalid", "the request was cut short", {}
    return status_of(error), code_of(error), str(error), {}
