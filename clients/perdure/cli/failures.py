"""Which exceptions are the user's to mend, and the line that says how."""

from perdure.kernel import AgentError, RefusedError
from perdure.machine import SetupError

_REMEDIES = {
    "forbidden": "`perdure whoami` shows your name, roles and groups.",
    "answered": "`perdure approvals` lists what still waits.",
}


class CommandError(AgentError):
    """A command cannot do what it was asked. The message gives the cause and the remedy."""


def explain(error: Exception) -> str | None:
    """The line to print, or `None` for a fault of ours, which deserves its traceback."""
    if isinstance(error, RefusedError) and (remedy := _REMEDIES.get(error.code)):
        return f"{str(error).rstrip('.')}. {remedy}"
    return str(error) if isinstance(error, AgentError | SetupError) else None
