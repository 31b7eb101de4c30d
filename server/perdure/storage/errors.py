"""What storage raises. No message holds a password."""

from perdure.kernel import AgentError


class StorageError(AgentError):
    """The log could not be opened, read or written."""


class DatabaseUnavailableError(StorageError):
    """The database is out of reach or cannot take writes for now. An append may or may not have landed."""


class WriteTooLargeError(StorageError):
    """The database takes other writes, but will never take this one. None of it was stored."""


class ReadTooSlowError(StorageError):
    """A read kept timing out while the database answered others. It may be too large, or the disk slow."""


class TooManyConnectionsError(DatabaseUnavailableError):
    """The server, the database or the user has reached its limit of connections."""


class SilentConnectionError(DatabaseUnavailableError):
    """A statement got no reply, and Postgres is not working on it."""


class SlowStatementError(DatabaseUnavailableError):
    """Postgres worked on a statement for longer than any may take."""
