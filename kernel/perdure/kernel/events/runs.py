"""Events of runs and turns, and the deltas of a reply that is being written."""

from dataclasses import field
from typing import ClassVar, Literal, TypeAlias

from perdure.kernel.events.base import CommandEvent, Event
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import NO_USAGE, Message, Usage
from perdure.kernel.types.view import Origin

StopReason: TypeAlias = Literal["stop", "aborted", "max_turns", "error"]
SteerMode: TypeAlias = Literal["steer", "follow_up", "interrupt"]


@frozen
class RunStart(CommandEvent):
    """A run began. `traceparent` is the W3C trace context of the caller, if it sent one.

    `output_schema` is the JSON Schema that its input asked the answer to fit, if any.
    """

    type: ClassVar[Literal["run_start"]] = "run_start"
    run: int
    traceparent: str = ""
    output_schema: str = ""


@frozen
class Steer(CommandEvent):
    """Input arrived while a run was open. The model reads it at the point that `mode` names."""

    type: ClassVar[Literal["steer"]] = "steer"
    message: Message
    mode: SteerMode = "steer"
    client_data: str = field(default="", repr=False)  # For its sender to know it by.


@frozen
class CancelRequested(CommandEvent):
    """Someone asked to stop one background task, or with no `task_id` everything. `done` follows."""

    type: ClassVar[Literal["cancel_requested"]] = "cancel_requested"
    task_id: str = ""
    reason: str = ""


@frozen
class TurnStart(Event):
    """A turn began: one model call and the tool calls that it asks for. Numbered from 1 in each run."""

    type: ClassVar[Literal["turn_start"]] = "turn_start"
    turn: int
    traceparent: str = ""


@frozen
class ModelCallStart(Event):
    """The model is about to be called. A later attempt replaces any partial text of an earlier one."""

    type: ClassVar[Literal["model_call_start"]] = "model_call_start"
    attempt: int = 1


@frozen
class ModelCallEnd(Event):
    """An attempt ended. With an `error` it failed, and viewers drop its partial text.

    `model` is set when another model answered than the one configured. `estimated_tokens` is the
    kernel's own guess at `usage.input_tokens`.
    """

    type: ClassVar[Literal["model_call_end"]] = "model_call_end"
    usage: Usage = NO_USAGE
    finish_reason: str = ""
    model: str = ""
    error: str = ""
    estimated_tokens: int = 0


@frozen
class MessageEvent(CommandEvent):
    """A message joined the conversation. An `interrupted` one is the text written before a cancel.

    A subagent's prompt has the origin `agent`, and `by` names the parent agent that wrote it.
    """

    type: ClassVar[Literal["message"]] = "message"
    message: Message
    origin: Origin = "model"
    interrupted: bool = False
    client_data: str = field(default="", repr=False)  # For its sender to know it by.


@frozen
class Repair(Event):
    """The model's output was unusable because of `problem`, and `prompt` asks it to try again."""

    type: ClassVar[Literal["repair"]] = "repair"
    problem: str
    prompt: str


@frozen
class TurnEnd(Event):
    """A turn ended, and each of its calls has its result."""

    type: ClassVar[Literal["turn_end"]] = "turn_end"
    turn: int


@frozen
class ErrorEvent(CommandEvent):
    """The run cannot go on. `kind` is the class of the exception, `status` a provider's HTTP status."""

    type: ClassVar[Literal["error"]] = "error"
    message: str
    kind: str = "AgentError"
    status: int | None = None


@frozen
class RunStopping(Event):
    """The run takes no more turns, and its `after_agent` hooks are due. Logged only if it has any."""

    type: ClassVar[Literal["run_stopping"]] = "run_stopping"
    reason: StopReason


@frozen
class Done(Event):
    """A run ended. `text` is its last answer; `usage` includes its summaries and subagents.

    If it is `typed`, the text is JSON that fits the output type or schema.
    """

    type: ClassVar[Literal["done"]] = "done"
    reason: StopReason
    text: str = ""
    usage: Usage = NO_USAGE
    error: str = ""
    run: int = 0
    typed: bool = False


@frozen
class TextDelta:
    """More of the answer: `text` goes at character `offset` of the attempt begun by event `call_seq`."""

    type: ClassVar[Literal["text_delta"]] = "text_delta"
    text: str
    call_seq: int = field(default=0, repr=False)
    offset: int = field(default=0, repr=False)


@frozen
class ThinkingDelta:
    """More of the model's reasoning, placed like a `TextDelta`."""

    type: ClassVar[Literal["thinking_delta"]] = "thinking_delta"
    text: str
    call_seq: int = field(default=0, repr=False)
    offset: int = field(default=0, repr=False)
