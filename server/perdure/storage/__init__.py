"""Where logs are kept: Postgres, with the leases and projections that daemons need, or one SQLite file."""

from perdure.storage.database import Database
from perdure.storage.erasure import erase, expired
from perdure.storage.errors import DatabaseUnavailableError, StorageError
from perdure.storage.lease import Lease
from perdure.storage.listings import (
    Counts,
    Page,
    PendingRequest,
    SessionInfo,
    counts,
    get_session,
    list_sessions,
    pending_requests,
)
from perdure.storage.notifier import Notice, Notifier
from perdure.storage.outbox import OutboxEntry, finish_announcement, postpone_announcement, take_announcements
from perdure.storage.postgres import PostgresCheckpointer
from perdure.storage.reads import heads, read_body, read_events, read_kinds, read_rows
from perdure.storage.rebuild import Difference, check_projections, rebuild_projections
from perdure.storage.replica import Replica
from perdure.storage.sqlite import SqliteCheckpointer

__all__ = [
    "Counts",
    "Database",
    "DatabaseUnavailableError",
    "Difference",
    "Lease",
    "Notice",
    "Notifier",
    "OutboxEntry",
    "Page",
    "PendingRequest",
    "PostgresCheckpointer",
    "Replica",
    "SessionInfo",
    "SqliteCheckpointer",
    "StorageError",
    "check_projections",
    "counts",
    "erase",
    "expired",
    "finish_announcement",
    "get_session",
    "heads",
    "list_sessions",
    "pending_requests",
    "postpone_announcement",
    "read_body",
    "read_events",
    "read_kinds",
    "read_rows",
    "rebuild_projections",
    "take_announcements",
]
