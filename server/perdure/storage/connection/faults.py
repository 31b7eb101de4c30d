"""Telling a transient fault from a lasting one, and naming it."""

import asyncio
import random
import ssl

import asyncpg

from perdure.storage.errors import DatabaseUnavailableError, SlowStatementError, StorageError

DRIVER_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

# Lost connection, rollback, lack of resources, shutdown, failed I/O; a read-only standby; timeouts.
_TRANSIENT_STATES = ("08", "40", "53", "57", "58", "25006", "55P03", "25P03")
_NO_PRIMARY_STATES = ("08", "57P", "25006")
_TOO_MUCH_STATES = ("57014", "53200", "53400")  # statement_timeout, memory, temp_file_limit.


def is_transient(error: BaseException) -> bool:
    """Whether the same statement may work if it is tried again."""
    if isinstance(error, asyncpg.PostgresError):
        return str(error.sqlstate).startswith(_TRANSIENT_STATES)
    lost = (OSError, DatabaseUnavailableError, asyncpg.InterfaceError, asyncpg.InternalClientError)
    return isinstance(error, lost) and not isinstance(error, ValueError)


def is_out_of_reach(error: BaseException) -> bool:
    """Whether the fault is in the way to the primary, and not in what the primary said."""
    if isinstance(error, asyncpg.PostgresError):
        return str(error.sqlstate).startswith(_NO_PRIMARY_STATES)
    return is_transient(error) and not isinstance(error, SlowStatementError)


def asked_too_much(error: BaseException) -> bool:
    """Whether a statement ran out of time or memory, which may be its own fault."""
    return isinstance(error, SlowStatementError) or getattr(error, "sqlstate", "") in _TOO_MUCH_STATES


def storage_error(error: Exception, target: object) -> StorageError:
    """The error to give a caller for one of the driver's."""
    if isinstance(error, StorageError):
        return error
    if is_transient(error):
        return DatabaseUnavailableError(f"the database at {target} is not available: {cause_of(error)}")
    return StorageError(f"the database at {target} refused a statement: {cause_of(error)}")


def cause_of(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    if isinstance(error, asyncpg.InternalClientError) and "cannot switch to state" in str(error):
        return "the server has ended the connection"  # It sent an error unasked, and has yet to hang up.
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was not accepted ({error.verify_message.rstrip('.')})"
    return str(error).partition("\n")[0].rstrip(".") or type(error).__name__


async def back_off(failures: int) -> None:
    """Wait before the next try: briefly after the first failure, and never more than a second."""
    await asyncio.sleep(min(0.01 * 2 ** min(failures, 7), 1.0) * random.uniform(0.5, 1.0))
