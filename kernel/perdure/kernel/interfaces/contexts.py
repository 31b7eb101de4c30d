"""What middleware, compactors and tools are given."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from perdure.kernel.events import (
    Custom,
    Diagnostic,
    InputRequest,
    MessageEvent,
    StoredEvent,
    SubagentCompleted,
    TaskKind,
)
from perdure.kernel.interfaces import waiting as waits
from perdure.kernel.interfaces.streams import Sink, read_stream
from perdure.kernel.log.checkpointer import read_page
from perdure.kernel.runtime.background import BackgroundTasks
from perdure.kernel.types.messages import NO_USAGE, Input, Message, ToolCall, Usage, to_message
from perdure.kernel.types.model import ModelRequest, ModelResponse
from perdure.kernel.types.text import clean_text, dump_json

if TYPE_CHECKING:
    from perdure.kernel.core.state import State
    from perdure.kernel.interfaces.strategies import ModelProvider, Sandbox, Tool
    from perdure.kernel.runtime.effect import Effect
    from perdure.kernel.runtime.plan import Plan
    from perdure.kernel.tools.prepared import PreparedCall


@dataclass(slots=True)
class Context:
    """The session as a hook sees it. What a hook must remember across a restart, it emits."""

    effect: Effect  # This and `plan` are for perdure's own code, and may change.
    plan: Plan

    @property
    def session_id(self) -> str:
        return self.effect.session.id

    @property
    def tenant(self) -> str:
        """Whose session this is. Session ids are unique only within a tenant."""
        return self.effect.session.host.tenant

    @property
    def state(self) -> State:
        """The fold of the log so far. Read it, never change it, and don't keep it across an `await`."""
        return self.effect.session.state

    @property
    def turn(self) -> int:
        """The number of the run's current or last turn."""
        return self.state.run.turns if self.state.run else 0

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
        self.effect.session.on_loop(lambda: self.effect.record(*events))

    async def commit(self) -> None:
        """Wait until everything logged so far is durable. Call it before work that must not be paid twice."""
        await self.effect.commit()

    async def read_log(self, since_seq: int = 0, limit: int | None = None) -> Sequence[StoredEvent]:
        """Read this session's committed events after `since_seq`."""
        return await read_page(self.effect.session.journal.log, self.session_id, since_seq, limit)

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

    async def call_model(self, request: ModelRequest, model: ModelProvider | None = None) -> ModelResponse:
        """Ask the agent's model, or another, without streaming. The cost is logged with the compaction."""
        await self.commit()
        response = await read_stream(model or self.plan.model, request)
        self.usage += response.usage
        return response


@dataclass(slots=True)
class ModelCallContext(Context):
    """Given to `wrap_model_call`. Pass `next` a copy with another `request`, `sink` or `model`."""

    request: ModelRequest
    sink: Sink
    model: ModelProvider


@dataclass(slots=True)
class ToolContext(Context):
    """Given to `wrap_tool_call` and to tools. Pass `next` a copy with another `call` to change its input.

    `call` has the arguments as the tool will get them: validated, and with their defaults.
    """

    call: ToolCall
    tool: Tool
    # This and `with_prepared` are for perdure's own code, and may change.
    prepared: PreparedCall = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.prepared is None:  # It was built by hand, perhaps outside any call.
            self.prepared = getattr(self.effect, "prepared", None)

    def with_prepared(self, prepared: PreparedCall) -> Self:
        if prepared is self.prepared and prepared.call is self.call:
            return self
        return replace(self, call=prepared.call, tool=prepared.tool, prepared=prepared)

    @property
    def call_id(self) -> str:
        return self.call.id

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt at this call, and different for every other call anywhere."""
        return waits.idempotency_key(self)

    @property
    def sandbox(self) -> Sandbox:
        return self.plan.sandbox

    @property
    def background(self) -> BackgroundTasks:
        """The session's background tasks."""
        return BackgroundTasks(self.effect.session, self.call.id, self.prepared)

    @property
    def in_background(self) -> bool:
        """Whether this call is running as a background task."""
        return self.call.id in self.state.tasks

    def move_to_background(self, label: str, kind: TaskKind = "joinable") -> str:
        """Run this same call again as a background task, where `in_background` is true. Return its id."""
        call = self.state.calls[self.call_id].call  # As logged, since the task is prepared afresh.
        return self.background.spawn_tool(label, call.name, call.input, kind, id=f"task-{call.id}").id

    def write(self, text: str) -> None:
        """Add to the live output of the background task that this call is. Does nothing in the foreground."""
        if task := self.background.get(self.call.id):
            task.write(text)

    async def ask(
        self, prompt: str, options: Sequence[str] = (), *, timeout_s: float | None = None, key: str = ""
    ) -> str:
        """Ask a person and return the answer. Raise `ToolError` if they decline or time runs out.

        A retry-safe tool steps aside while it waits, and runs again from its top with the answer.
        Any other keeps waiting in memory, so a restart leaves its outcome unknown.

        An answer belongs to the question with the same words and options. Give a `key` to one whose
        words change from pass to pass, and the answer belongs to that.
        """
        deadline = None if timeout_s is None else self.effect.session.host.now() + timeout_s
        choices = tuple(map(clean_text, options))
        request = InputRequest("", clean_text(prompt), "question", choices, self.call.id, self.call.name)
        return await waits.ask_question(self, replace(request, deadline=deadline, key=clean_text(key)))

    def ask_blocking(
        self, prompt: str, options: Sequence[str] = (), *, timeout_s: float | None = None, key: str = ""
    ) -> str:
        """`ask`, for a tool that is a plain function."""
        if self.effect.session.in_own_thread:
            raise RuntimeError("ask_blocking would freeze the event loop: use `await ctx.ask(...)` here")
        return self.effect.session.spawn(self.ask(prompt, options, timeout_s=timeout_s, key=key)).result()

    async def delegate(self, agent: str, prompt: str, *, traceparent: str = "") -> SubagentCompleted:
        """Hand `prompt` to a hosted agent in a child session, and return how it ended.

        The tool must be retry-safe: it steps aside while it waits. A call has at most one child.
        """
        return waits.delegate(self, agent, prompt, traceparent)
