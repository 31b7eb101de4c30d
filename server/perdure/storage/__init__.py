"""Where logs are kept: Postgres, with the leases and projections that daemons need, or one SQLite file.

From the bottom up: `errors`; `connection`; `commits` and `schema`; `database`; `reads` and `erasure`;
`postgres` and `sqlite`; `replicas`, `queries` and `rebuild`. Imports only point down.
"""

from perdure.storage.database import Database
from perdure.storage.errors import DatabaseUnavailableError, StorageError
from perdure.storage.postgres import PostgresCheckpointer
from perdure.storage.rebuild import Difference, check_projections, rebuild_projections
from perdure.storage.sqlite import SqliteCheckpointer

__all__ = [
    "Database",
    "DatabaseUnavailableError",
    "Difference",
    "PostgresCheckpointer",
    "SqliteCheckpointer",
    "StorageError",
    "check_projections",
    "rebuild_projections",
]
