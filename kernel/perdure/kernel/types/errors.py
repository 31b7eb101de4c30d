"""Every exception that the kernel raises on purpose."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

from perdure.kernel.types.text import clean_text

ProviderFault: TypeAlias = Literal["response", "connection", "overflow", "quota"]
RefusedPart: TypeAlias = Literal["", "images", "pdfs", "reasoning", "roles", "settings"]
RefusalCode: TypeAlias = Literal["invalid", "not_found", "busy", "answered", "limit", "forbidden", "state"]

_FRAMES_LOGGED = 10

logger = logging.getLogger(__name__)


class AgentError(Exception):
    """The base of every error that the kernel raises."""


class ProviderError(AgentError):
    """A model call failed.

    `status` is the HTTP status, or the one that an error inside a stream stands for. `fault` is
    `connection` when the server was unreachable, went silent or ended its stream early, `overflow`
    when the request exceeds the context window, and `quota` when the account has run out.

    `should_retry` is the server's own advice, if it gave any. `refused_part` is the part of the request
    that the server seems to object to, which decides the repair that is tried first.
    """

    def __init__(
        self,
        message: str,
        status: int | None = None,
        *,
        fault: ProviderFault = "response",
        retry_after_s: float | None = None,
        should_retry: bool | None = None,
        refused_part: RefusedPart = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.fault = fault
        self.retry_after_s = retry_after_s
        self.should_retry = should_retry
        self.refused_part = refused_part


class ToolError(AgentError):
    """Raised by a tool to give the model an error result in exactly these words."""


class StepError(ToolError):
    """The step `step` failed, on this pass or an earlier one. `kind` is the class of what it raised."""

    def __init__(self, step: str, error: str, kind: str) -> None:
        super().__init__(f"Step {step!r} failed: {error}")
        self.step = step
        self.kind = kind


class WaitTimeoutError(ToolError, TimeoutError):
    """A wait for a signal or a callback ended without one."""


class CodecError(AgentError):
    """A model's output could not be decoded. `output` holds the text that it wrote."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class IncompleteAnswerError(AgentError):
    """The model's answer was cut off or refused. What it had written is in the conversation."""


class ContextOverflowError(AgentError):
    """The conversation cannot be made to fit the model's context window."""


class MaxTurnsError(AgentError):
    """A run used all its turns without reaching an answer."""


class AbortError(AgentError):
    """A run was stopped from outside."""


class CheckpointConflictError(AgentError):
    """An append expected the log to end at `expected`, but another writer has moved it to `actual`."""

    def __init__(self, session: str, expected: int, actual: int) -> None:
        super().__init__(f"another writer changed session {session!r}: it ends at {actual}, not {expected}")
        self.session = session
        self.expected = expected
        self.actual = actual


class InvalidLogError(AgentError, ValueError):
    """Events cannot be folded, because no session could have logged them in that order."""


class RefusedError(AgentError):
    """A command was refused and nothing was logged. `code` gives the kind of reason."""

    def __init__(self, code: RefusalCode, message: str, **details: str) -> None:
        super().__init__(message)
        self.code = code
        self.details = details


class Park(BaseException):
    """Unwinds a call that has to wait. Like cancellation, it must pass through `except Exception`."""


class Superseded(BaseException):
    """Unwinds an effect whose start lost a race with a command, so that it can be decided again."""


class LeaseLost(BaseException):
    """This process no longer owns the session, and may log nothing more for it."""


@contextmanager
def needs_packages(what: str, packages: str) -> Iterator[None]:
    """Around code that imports what the small install leaves out."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{what} needs more than perdure's small install has: pip install {packages}"
        raise ModuleNotFoundError(message, name=error.name) from error


def log_tool_fault(tool: str, error: BaseException) -> None:
    """Say where a tool's own code failed. Its message stays out, since an erasure cannot reach this log."""
    if not isinstance(error, AgentError):
        frames = "".join(traceback.format_tb(error.__traceback__, limit=-_FRAMES_LOGGED)).rstrip()
        logger.warning("the tool %s raised %s at\n%s", tool, type(error).__name__, frames)


def describe(error: BaseException) -> str:
    """One error in words: ours as they stand, any other with its class."""
    text = clean_text(str(error))
    return text if isinstance(error, AgentError) and text else f"{type(error).__name__}: {text}".rstrip(": ")
