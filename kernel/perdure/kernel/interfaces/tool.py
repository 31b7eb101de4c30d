"""What a tool is, what it is given, and what it returns."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, Protocol, Self, get_args, runtime_checkable
from weakref import WeakValueDictionary

from typing_extensions import TypeVar

from perdure.kernel.core.limits import WAIT_S_MAX
from perdure.kernel.events import InputRequest, SubagentCompleted, SubagentStarted, TaskKind, ToolStatus
from perdure.kernel.interfaces.background import BackgroundTasks
from perdure.kernel.interfaces.questions import ask_question
from perdure.kernel.interfaces.resumable import ResumableContext, Seconds
from perdure.kernel.interfaces.steps import ToolPass, derived_key
from perdure.kernel.interfaces.strategies import Sandbox
from perdure.kernel.types.errors import Park, ToolError
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import ImageBlock, ToolCall
from perdure.kernel.types.text import clean_text, dump_json, parse_object

DepsT = TypeVar("DepsT", default=Any)


@runtime_checkable
class Tool(Protocol):
    """Something that a model can call. `define_tool` makes one from a typed function.

    After a crash, a started call is run again only if the tool is `retry_safe`. Otherwise its outcome
    is unknown: the model is told so or, with `ask_if_unknown`, a person is asked to settle it.

    It may also have `resumable`, `version`, `paths` and `commands`, as `define_tool` describes.
    """

    name: str
    description: str
    parameters: Mapping[str, Any]
    timeout_s: float | None = 600.0
    retry_safe: bool = False
    ask_if_unknown: bool = False

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        """Return the input as the tool will use it, or raise `ToolError`.

        With the schema's defaults added, that is what a policy judges, an approver sees and `execute` gets.
        A tool that wraps another returns what that one's `validate` does.
        """
        return input

    async def execute(self, input: dict[str, Any], ctx: ToolContext) -> object:
        """Do the work. Return text, a `ToolOutput`, or anything that JSON can hold.

        An exception becomes an error result, and the run goes on.
        """


class ToolLike(Protocol):
    """A tool of LangChain, OpenAI Agents or Pydantic AI, as far as a type checker can tell without them."""

    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str | None: ...


_STATUSES = get_args(ToolStatus)


@frozen
class ToolOutput:
    """A tool's result in full, for when plain text will not do."""

    content: str
    status: ToolStatus = "completed"
    images: tuple[ImageBlock, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.content, str) or self.status not in _STATUSES:
            raise ValueError(f"a ToolOutput is text and one of {', '.join(_STATUSES)}")
        if not isinstance(self.images, tuple):
            object.__setattr__(self, "images", tuple(self.images))
        for image in self.images:
            if not isinstance(image, ImageBlock):
                raise TypeError(f"a ToolOutput's images are ImageBlocks, not {type(image).__name__}")

    @property
    def is_error(self) -> bool:
        return self.status != "completed"


@frozen
class PreparedCall:
    """`call` has the arguments as `tool` will get them, and `sent` those that they were parsed from."""

    tool: Tool
    call: ToolCall
    sent: str
    parsed: Any = None  # The same arguments as Python values, if the tool is a typed function or wraps one.


@dataclass(slots=True)
class ToolContext(ResumableContext, Generic[DepsT]):
    """Given to `wrap_tool_call` and to tools. Pass `next` a copy with another `call` to change its input.

    `call` has the arguments as the tool will get them: validated, and with their defaults.
    `deps` is what the agent's lifespan yielded. Name its type as `ToolContext[Pool]`.
    """

    call: ToolCall
    tool: Tool
    # This and `with_prepared` are for perdure's own code, and may change.
    prepared: PreparedCall = None  # type: ignore[assignment]
    deps: DepsT = field(default=None, repr=False)  # type: ignore[assignment]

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
        """The same on every attempt at this call or step, and different for every other one anywhere."""
        step = self.effect.current_pass and self.effect.current_pass.running_step
        return derived_key(self._call_key, f"step {step}") if step else self._call_key

    @property
    def _pass(self) -> ToolPass:
        effect, tool = self.effect, self.tool
        effect.current_pass = effect.current_pass or ToolPass(
            effect, self.call_id, self._call_key, fingerprint(tool), may_rerun(tool)
        )
        current: ToolPass = effect.current_pass
        return current

    @property
    def _call_key(self) -> str:
        asked_at = self.state.calls[self.call_id].asked_at
        return hashlib.sha256(f"{self.session_id}\0{self.call_id}\0{asked_at!r}".encode()).hexdigest()[:32]

    @property
    def sandbox(self) -> Sandbox:
        return self.plan.sandbox

    @property
    def background(self) -> BackgroundTasks:
        """The session's background tasks."""
        own = (self.prepared.call, self.prepared.sent) if self.prepared else None
        return BackgroundTasks(self.effect.tasks, self.call.id, own)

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
        self, prompt: str, options: Sequence[str] = (), *, timeout_s: Seconds | None = None, key: str = ""
    ) -> str:
        """Ask a person and return the answer. Raise `ToolError` if they decline or time runs out.

        A resumable or retry-safe tool parks while it waits, and runs again from its top with the answer.
        Any other keeps waiting in memory, so a restart leaves its outcome unknown.

        An answer belongs to the question with the same words and options. Give a `key` to one whose
        words change from pass to pass, and the answer belongs to that.
        """
        is_endless = timeout_s is None or (isinstance(timeout_s, int | float) and timeout_s > WAIT_S_MAX)
        deadline = None if is_endless else self._deadline(prompt, timeout_s)
        choices = tuple(map(clean_text, options))
        request = InputRequest("", clean_text(prompt), "question", choices, self.call.id, self.call.name)
        request = replace(request, deadline=deadline, key=clean_text(key))
        if self.effect.current_pass:
            await self._pass.until_no_step_runs()
        return await ask_question(self.effect, request, may_rerun(self.tool), self._for_a_later_pass)

    def ask_blocking(
        self, prompt: str, options: Sequence[str] = (), *, timeout_s: Seconds | None = None, key: str = ""
    ) -> str:
        """`ask`, for a tool that is a plain function."""
        return self.effect.thread.block_on("ask", self.ask(prompt, options, timeout_s=timeout_s, key=key))

    async def delegate(self, agent: str, prompt: str, *, traceparent: str = "") -> SubagentCompleted:
        """Hand `prompt` to a hosted agent in a child session, and return how it ended.

        The tool must be resumable or retry-safe: it parks while it waits. A call has at most one child.
        """
        if not isinstance(agent, str):
            raise TypeError(f"delegate takes an agent's name, not a {type(agent).__name__}")
        child = f"sub-{self._call_key[:16]}"
        wait = self.state.calls[self.call_id].results.get(child)
        if wait and isinstance(wait.result, SubagentCompleted):
            return wait.result
        if not self.effect.durable:
            raise ToolError("Child sessions need the daemon. In a library, call the other agent's send().")
        if not may_rerun(self.tool):
            raise ToolError(
                f"{self.tool.name} must be retry-safe to delegate, because it runs again afterwards."
            )
        if self.effect.current_pass:
            await self._pass.until_no_step_runs()
        if self.effect.parked:  # A second wait would take the place of the one that is open.
            raise Park
        version = fingerprint(self.tool)
        self.effect.park(
            SubagentStarted(self.call_id, child, agent, clean_text(prompt), traceparent, version)
        )

    def _for_a_later_pass(self, request: InputRequest) -> InputRequest:
        """A question, with what the pass that gets its answer must know of this one."""
        input, logged = self.prepared.call.input, self.state.calls[self.call_id].call.input
        shown = "" if input == logged else dump_json(self.plan.redactor(input))
        return replace(request, arguments=shown, fingerprint=fingerprint(self.tool))


function_tools: WeakValueDictionary[int, Tool] = WeakValueDictionary()
"""The tools that `define_tool` has made, by the `id` of their schemas."""


def defined_with(parameters: object) -> Tool | None:
    """The function tool whose very schema this is. A wrapper that offers it has that tool's arguments."""
    return function_tools.get(id(parameters))


def declared(tool: Tool, option: Literal["version", "paths", "commands"]) -> Any:
    """One of a tool's optional attributes. A wrapper has those of the function whose schema it offers."""
    value = getattr(tool, option, None)
    if value is None:
        value = getattr(defined_with(tool.parameters), option, None)
    # A class may have an attribute of the same name for a purpose of its own.
    if option == "version":
        return str(value) if isinstance(value, str | int | float) else ""
    if type(value) is tuple and not value:
        return ()
    names = [value] if isinstance(value, str) else value if isinstance(value, list | tuple | set) else ()
    return tuple(name for name in names if isinstance(name, str))


def needs_approval(tool: Tool) -> bool:
    """Whether a tool, or the one whose schema it offers, demands an approval whatever the policy says."""
    return (
        getattr(tool, "needs_approval", False) is True
        or getattr(defined_with(tool.parameters), "needs_approval", False) is True
    )


def may_rerun(tool: Tool) -> bool:
    """Whether a tool may be run again from its top. A wrapper must say so itself, as it may have effects."""
    return tool.retry_safe or getattr(tool, "resumable", False) is True


def fingerprint(tool: Tool) -> str:
    """Names one version of a tool, by what the model and the approver are told. Its code is no part."""
    schema = parse_object(dump_json(tool.parameters))
    told = json.dumps([tool.name, tool.description, schema, declared(tool, "version")], sort_keys=True)
    return hashlib.sha256(told.encode()).hexdigest()[:16]
