"""What middleware and compactors are given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, Self

from perdure.kernel.core.state import State
from perdure.kernel.events import Custom, Diagnostic, MessageEvent, StoredEvent
from perdure.kernel.interfaces.handle import Handle, Parts
from perdure.kernel.interfaces.strategies import ModelProvider, Sink, read_stream
from perdure.kernel.types.messages import NO_USAGE, Input, Message, Usage, countable, to_message
from perdure.kernel.types.model import ModelRequest, ModelResponse
from perdure.kernel.types.text import clean_text, dump_json
from perdure.kernel.types.users import User


@dataclass(slots=True)
class Context:
    """The session as a hook sees it. What a hook must remember across a restart, it emits."""

    effect: Handle  # This and `plan` are for perdure's own code, and may change.
    plan: Parts

    @property
    def session_id(self) -> str:
        return self.effect.session_id

    @property
    def tenant(self) -> str:
        """Whose session this is. Session ids are unique only within a tenant."""
        return self.effect.tenant

    @property
    def user(self) -> User | None:
        """Who the session is for, as verified when it was made."""
        return self.state.user

    @property
    def context(self) -> dict[str, Any]:
        """What a trusted backend said about the session. The model and the user are not shown it."""
        return self.state.context

    @property
    def labels(self) -> dict[str, str]:
        """For finding and counting sessions. Let them grant nothing."""
        return self.state.labels

    @property
    def state(self) -> State:
        """The fold of the log so far. Read it, never change it, and don't keep it across an `await`."""
        return self.effect.state

    @property
    def turn(self) -> int:
        """The number of the run's current or last turn."""
        return run.turns if (run := self.effect.state.run) else 0

    @property
    def messages(self) -> tuple[Message, ...]:
        """The conversation as the model sees it."""
        return self.state.view.messages

    def emit(self, name: str, data: object = None) -> None:
        """Log a `custom` event. `state.custom[name]` then holds `data` as JSON text. Safe in any thread."""
        self.record(Custom(clean_text(name), dump_json(data)))

    def warn(self, message: str, code: str = "") -> None:
        """Log a warning for people, which the model does not see. Safe in any thread."""
        self.record(Diagnostic(clean_text(message), code, "warning"))

    def record(self, *events: StoredEvent) -> None:
        """Log events of the kernel's own types. Safe in any thread; ignored once the hook or call is over."""
        self.effect.thread.call(lambda: self.effect.record(*events))

    async def commit(self) -> None:
        """Wait until everything logged so far is durable. Call it before work that must not be paid twice."""
        await self.effect.commit()

    async def read_log(self, since_seq: int = 0, limit: int | None = None) -> Sequence[StoredEvent]:
        """Read this session's committed events after `since_seq`."""
        return await self.effect.read_log(since_seq, limit)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, to hand to `next`."""
        return replace(self, **changes)


@dataclass(slots=True)
class TurnContext(Context):
    """Given to `before_agent`, `before_model` and `after_agent`."""

    def remind(self, content: Input) -> None:
        """Add a notice to the conversation, for the model to read in its next call."""
        self.effect.record(MessageEvent(to_message(content), "notice"))


@dataclass(slots=True)
class CompactionContext(Context):
    """Given to a `Compactor`. Unless the `reason` is mere `pressure`, it should shrink the view now."""

    reason: Literal["pressure", "overflow", "requested"] = "pressure"
    instructions: str = ""
    usage: Usage = NO_USAGE
    model_called: str = ""

    async def call_model(self, request: ModelRequest, model: ModelProvider | None = None) -> ModelResponse:
        """Ask the agent's model, or another, without streaming. The cost is logged with the compaction."""
        await self.commit()
        model = model or self.plan.model
        response = await read_stream(model, request)
        self.model_called = response.model or model.id
        self.usage += countable(response.usage)
        return response


class Compactor(Protocol):
    """Shrinks the model's view of a conversation. It is consulted before each model call."""

    async def compact(self, messages: Sequence[Message], ctx: CompactionContext) -> Sequence[Message]:
        """Return the messages to keep from now on; `messages` itself to change nothing.

        Every call must keep its result. Only the difference is logged. An exception ends the run.
        """


@dataclass(slots=True)
class ModelCallContext(Context):
    """Given to `wrap_model_call`. Pass `next` a copy with another `request`, `sink` or `model`."""

    request: ModelRequest
    sink: Sink
    model: ModelProvider
