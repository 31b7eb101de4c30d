"""Every name that `perdure.storage` exports."""

from .database import Database as Database
from .errors import DatabaseUnavailableError as DatabaseUnavailableError, StorageError as StorageError
from .postgres import PostgresCheckpointer as PostgresCheckpointer
from .rebuild import (
    Difference as Difference,
    check_projections as check_projections,
    rebuild_projections as rebuild_projections,
)
from .sqlite import SqliteCheckpointer as SqliteCheckpointer
