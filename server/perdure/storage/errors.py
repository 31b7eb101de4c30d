"""What storage raises. No message holds a password."""

from perdure.kernel.errors import AgentError


class StorageError(AgentError):
    """The log could not be opened, read or written."""


class DatabaseUnavailableError(StorageError):
    """The database is out of reach or cannot take writes for now. An append may or may not have landed."""
