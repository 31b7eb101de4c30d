"""Events of background tasks and subagents."""

from dataclasses import field
from typing import ClassVar, Literal, TypeAlias

from perdure.kernel.events.base import CommandEvent, Event, WithArguments
from perdure.kernel.events.runs import StopReason
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import NO_USAGE, Usage

TaskKind: TypeAlias = Literal["joinable", "detached"]
BackgroundStatus: TypeAlias = Literal["completed", "partial", "failed", "cancelled"]
"""How a background task ended. Anything but `completed` counts as an error."""


@frozen
class BackgroundStarted(CommandEvent, WithArguments):
    """A background task began. One with a `tool` runs as a call whose id is the task's.

    `call_id` is the call that started it. If it `wakes`, its completion starts a run in an idle session.
    """

    type: ClassVar[Literal["background_started"]] = "background_started"
    id: str
    label: str
    kind: TaskKind = "joinable"
    tool: str = ""
    arguments: str = ""
    call_id: str = ""
    wakes: bool = False


@frozen
class BackgroundCompleted(Event):
    """A background task ended. The model is told `content` once. `output` is the end of its live output.

    `dropped` is about how many characters of that output neither has.
    """

    type: ClassVar[Literal["background_completed"]] = "background_completed"
    id: str
    label: str
    content: str
    status: BackgroundStatus = "completed"
    output: str = ""
    dropped: int = 0

    @property
    def is_error(self) -> bool:
        return self.status != "completed"


@frozen
class SubagentStarted(Event):
    """A call handed `prompt` to `agent` in the child session `session`."""

    type: ClassVar[Literal["subagent_started"]] = "subagent_started"
    call_id: str
    session: str
    agent: str
    prompt: str
    traceparent: str = ""
    fingerprint: str = field(default="", repr=False)  # The version of the tool that made the call.


@frozen
class SubagentCompleted(CommandEvent):
    """A child session finished its work."""

    type: ClassVar[Literal["subagent_completed"]] = "subagent_completed"
    call_id: str
    session: str
    reason: StopReason
    text: str = ""
    usage: Usage = NO_USAGE
    unmetered_calls: int = 0


@frozen
class ParentNotified(Event):
    """This child session's result is committed to its parent's log."""

    type: ClassVar[Literal["parent_notified"]] = "parent_notified"
