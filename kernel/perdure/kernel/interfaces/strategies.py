"""The nine roles that an agent is assembled from, and the log that it writes to.

Each is a `Protocol`: any object of the right shape will do. Assign a new one to a live agent and
it takes effect at the next turn. `Tool` and `Compactor` stand beside the contexts that they are given.
"""

from __future__ import annotations

import builtins
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import CoroutineType
from typing import Any, Protocol, TypeAlias, runtime_checkable

from perdure.kernel.events import Always, ApprovalRequest, Delta, InputRequest, Permission, StoredEvent
from perdure.kernel.types.errors import CodecError, ProviderError
from perdure.kernel.types.messages import Message, ToolCall
from perdure.kernel.types.model import ModelRequest, ModelResponse
from perdure.kernel.types.requirements import Requirement


@runtime_checkable
class ModelProvider(Protocol):
    """Calls one model.

    A provider may also have `context_window: int | None`, and `async def prepare()`, which is
    awaited before each turn and may learn the window or start a server.
    """

    @property
    def id(self) -> str:
        """The model's name for logs and traces, as `provider:model`."""

    def stream(self, request: ModelRequest) -> AsyncIterator[Delta | ModelResponse]:
        """Yield deltas in order, then exactly one response.

        Raise `ProviderError` for any failure, before or during the stream. Stop at once when
        cancelled. Don't retry: that is middleware's job.
        """


class ToolCallCodec(Protocol):
    """Decides how tool calls are put to a model and read from its replies. It holds no state."""

    @property
    def name(self) -> str: ...

    def encode(self, request: ModelRequest) -> ModelRequest:
        """Rewrite a request for the provider. A longer conversation must extend a shorter one's encoding."""

    def decode(self, response: ModelResponse, request: ModelRequest) -> Message:
        """Read the reply to `request` (as it was before encoding), or raise `CodecError`.

        Each call in the result has a JSON object as its arguments. Cut-off output never becomes a call.
        """

    def text_filter(self, request: ModelRequest) -> Callable[[str], str]:
        """Make a function that takes one reply's text piece by piece and returns what a viewer may see."""

    def repair_prompt(self, error: CodecError) -> str:
        """Tell the model what was wrong with `error.output`, which it will not otherwise see again."""


@dataclass(frozen=True, slots=True)
class Verdict:
    """A policy's decision, with the id of the rule that made it (empty for a default) and the reason.

    When several rules ask, `others` has the rest of them, and the approver is shown all.
    A verdict that asks can say in `requirement` who must approve.
    """

    decision: Permission
    rule: str = ""
    reason: str = ""
    others: tuple[Verdict, ...] = ()
    requirement: Requirement | None = None


class PermissionPolicy(Protocol):
    """Decides whether a call may run."""

    def check(self, call: ToolCall) -> Verdict | Awaitable[Verdict]:
        """Judge one call, whose arguments are those that the tool will get, with its defaults.

        It may be asked again. An exception denies.
        """


@dataclass(frozen=True, slots=True)
class Approval:
    """A person's answer to an approval request.

    `input` replaces the call's arguments. `always` also allows, for the rest of the session, this
    exact call or every call of this tool, until a rewind or a change of agent or tool. The model sees
    the `reason` for a denial. Where a rule names approvers or a quorum, `by` and `groups` say who answers.
    """

    allow: bool
    reason: str = ""
    input: Mapping[str, Any] | None = None
    always: Always = ""
    by: str = ""
    groups: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.allow, bool):  # Or `Approval("deny")` would allow.
            raise TypeError(f"an Approval's first argument is True or False, not {self.allow!r}")


class ApprovalHandler(Protocol):
    """Asks a person about a call. Any function of this shape is one; a plain one runs in a thread."""

    def __call__(self, request: ApprovalRequest, /) -> Approval | bool | Awaitable[Approval | bool]:
        """Answer the request. After a restart it is asked again. An exception denies.

        Under a quorum it is called once for each vote, and again if an answer may not count.

        In a library, a session's requests come one at a time. So do all of an agent's to a plain function.
        """


class InputHandler(Protocol):
    """Puts a question to a person. Any function of this shape is one; a plain one runs in a thread."""

    def __call__(self, request: InputRequest, /) -> str | Approval | Awaitable[str | Approval]:
        """Return the answer, or an `Approval` to decline, run a call again or extend a budget.

        Empty text declines, and the only text that extends a budget is "y" or "yes".
        """


class Store(Protocol):
    """Loads and saves a conversation's plain messages. `legacy_store_adapter` makes it a log."""

    async def load(self, session: str) -> Sequence[Message] | None:
        """Return what was last saved, or `None` for an unknown session."""

    async def save(self, session: str, messages: Sequence[Message]) -> None:
        """Replace the session's messages."""


@dataclass(frozen=True, slots=True)
class Command:
    """A process to start: its arguments, folder and whole environment."""

    argv: tuple[str, ...]
    cwd: Path
    env: Mapping[str, str] = field(default_factory=dict)


class Sandbox(Protocol):
    """Confines the processes that tools start."""

    def wrap(self, command: Command) -> Command:
        """Return the command that runs `command` confined, with its `cwd` as the writable workspace."""


class Checkpointer(Protocol):
    """An append-only log per session. Sequence numbers start at 1 and have no gaps.

    `checkpointer_conformance` tests this contract.
    """

    async def append(
        self, session: str, events: Sequence[StoredEvent], expected_head: int | None = None
    ) -> int:
        """Store all the events or none, numbered by `store_events`, and return the new head.

        Raise `CheckpointConflictError` if `expected_head` is given and is not the head.
        """

    async def read(self, session: str, since_seq: int = 0) -> Sequence[StoredEvent]:
        """Return the events after `since_seq`, in order.

        It may take a third argument, `limit: int | None = None`, and return only the first so many.
        Long sessions are then read in pages.
        """

    async def head(self, session: str) -> int:
        """Return the last sequence number, or 0 for an unknown session."""

    async def list(self) -> builtins.list[str]:
        """Return the ids of the sessions that have events."""

    async def delete(self, session: str) -> None:
        """Erase a session. Erasing an unknown one does nothing."""


@runtime_checkable
class SnapshotCache(Protocol):
    """What a `Checkpointer` may add so that long sessions open quickly. It may forget at any time."""

    async def load_snapshot(self, session: str, version: str) -> bytes | None:
        """Return the session's last snapshot, if it has this `version`."""

    async def save_snapshot(self, session: str, version: str, seq: int, data: bytes) -> None:
        """Replace the session's snapshot by one of the state at `seq`. It goes when the session does."""


class NoopSandbox:
    """A `Sandbox` that runs every command as it is. It is a library agent's default."""

    def wrap(self, command: Command) -> Command:
        return command


noop_sandbox = NoopSandbox


Sink: TypeAlias = Callable[[Delta], None]
"""Where a model call's deltas go."""


async def read_stream(model: ModelProvider, request: ModelRequest, sink: Sink | None = None) -> ModelResponse:
    """Call a model, passing its deltas to `sink`, and return its response."""
    response = None
    stream = model.stream(request)
    if isinstance(stream, CoroutineType):
        stream.close()
        raise TypeError(f"{model.id}: stream must yield its ModelResponse, not return it")
    try:
        async for item in stream:
            if isinstance(item, ModelResponse):
                response = item
            elif not isinstance(item, Delta):
                raise TypeError(
                    f"{model.id}: stream must yield deltas and a ModelResponse, not {item!r:.200}"
                )
            elif sink:
                sink(item)
    finally:
        if close := getattr(stream, "aclose", None):
            await close()
    if response is None:
        raise ProviderError(f"{model.id} ended its stream without a response", fault="connection")
    return response
