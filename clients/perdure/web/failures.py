"""A failed call to the daemon, as a code and as an HTTP status."""

from perdure.client import ClientError, RefusedError, UnauthenticatedError, UnreachableError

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
