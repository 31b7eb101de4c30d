"""The entries of a transcript: each one thing that happened, linked to what it belongs with."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from perdure.kernel import (
    ImageBlock,
    Message,
    Requirement,
    ThinkingBlock,
    events as e,
    still_needed,
    voters_of,
)

Standing: TypeAlias = Literal["current", "queued", "withdrawn", "hidden", "rewound"]


@dataclass(eq=False)
class Entry:
    """One thing that happened, at `event`. Its `standing` says whether the model's view holds it."""

    event: e.StoredEvent
    standing: Standing = field(default="current", kw_only=True)


@dataclass(eq=False)
class Note(Entry):
    """An event that speaks for itself, such as a compaction or the end of a run."""

    call: "Call | None" = None


@dataclass(eq=False)
class ModelCall(Entry):
    """One attempt to call the model. `text` and `thinking` are what it has streamed."""

    text: str = ""
    thinking: str = ""
    end: e.ModelCallEnd | None = None
    status: Literal["open", "replied", "dropped"] = "open"


@dataclass(eq=False)
class Said(Entry):
    """A message. A subagent's prompt has the origin "agent", and is `by` the parent agent."""

    message: Message
    origin: str
    by: str = ""
    mode: str = ""  # If it came while a run was open: "steer", "follow_up" or "interrupt".
    interrupted: bool = False
    model_call: ModelCall | None = None
    feedback: list["Feedback"] = field(default_factory=list, repr=False)  # Each author's latest.

    @property
    def images(self) -> list[ImageBlock]:
        return [it for it in self.message.content if isinstance(it, ImageBlock)]

    @property
    def thinking(self) -> list[str]:
        return [it.text for it in self.message.content if isinstance(it, ThinkingBlock) and it.text]


@dataclass(eq=False)
class Feedback(Entry):
    """A score for `reply`, if that is in this stretch of the log. Its author may have `replaced` it since."""

    event: e.Feedback
    reply: Said | None
    replaced: bool = False


@dataclass(eq=False)
class Call(Entry):
    """A tool call. `asked` is the model's arguments, and `arguments` is what stands after any edit."""

    id: str
    name: str
    asked: str
    arguments: str
    reply: Said | None = None
    status: str = "pending"  # Then "waiting" or "running", and at last that of its result.
    verdict: e.PermissionDecision | None = None
    requests: list["Request"] = field(default_factory=list, repr=False)
    attempts: list["Attempt"] = field(default_factory=list, repr=False)
    steps: list["Step"] = field(default_factory=list, repr=False)
    waits: list["Wait"] = field(default_factory=list, repr=False)
    result: "Result | None" = field(default=None, repr=False)
    subagent: e.SubagentStarted | None = None
    resumed_seq: int = field(default=0, repr=False)  # Where its tool last started from its top.
    moved: bool = False  # It went on as a task, which has the real result.


@dataclass(eq=False)
class Task(Call):
    """A background task. `continues` is the id of the call that it carries on, if it is one that moved."""

    label: str = ""
    continues: str = ""


@dataclass(eq=False)
class Attempt(Entry):
    """A tool started. Only a call's last attempt has a result: the outcome of any other is unknown."""

    event: e.ToolCallStart | e.CallClaimed
    call: Call
    number: int

    @property
    def changed_arguments(self) -> str:
        """What a local tool got, if middleware or parsing changed that."""
        return self.event.arguments if isinstance(self.event, e.ToolCallStart) else ""


@dataclass(eq=False)
class Step(Entry):
    """One attempt at a step of a call. One that a person settled without its having begun has no start."""

    event: e.StepStarted | e.StepEnded
    call: Call
    end: e.StepEnded | None = None

    @property
    def status(self) -> str:
        """It is "unknown" once the call has moved on without seeing it end."""
        if self.end:
            return "failed" if self.end.error_kind else "completed"
        is_current = self.call.status == "running" and self.event.seq > self.call.resumed_seq
        return "running" if is_current else "unknown"


@dataclass(eq=False)
class Wait(Entry):
    """A call parked until a time, a signal or a callback. `deadline` follows any move of the clock."""

    event: e.WaitStarted
    call: Call
    deadline: float | None
    end: e.WaitEnded | None = None
    signal: e.SignalReceived | None = None  # The one that it took.

    @property
    def is_open(self) -> bool:
        return not (self.end or self.call.result)


@dataclass(eq=False)
class Result(Entry):
    call: Call
    content: str
    status: str
    images: tuple[ImageBlock, ...] = ()


@dataclass(eq=False)
class Request(Entry):
    """An approval or a question that was put to people."""

    event: e.Request
    call: Call | None
    answer: "Answer | None" = field(default=None, repr=False)
    progress: list["Progress"] = field(default_factory=list, repr=False)

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        """Who must approve, with the votes so far."""
        latest = (self.answer or (self.progress[-1] if self.progress else self)).event
        return latest.requirements


@dataclass(eq=False)
class Progress(Entry):
    """A vote or an escalation. The request stays open."""

    event: e.Vote | e.Escalated
    request: Request | None
    call: Call | None

    @property
    def text(self) -> str:
        event, needed = self.event, still_needed(self.event.requirements)
        what = f"{event.by} approved" if isinstance(event, e.Vote) else f"Escalated to {', '.join(event.to)}"
        return f"{what}; it still needs {needed}"


@dataclass(eq=False)
class Answer(Entry):
    """How a request was closed. Its event has the decision, its author and any edit."""

    event: e.Resolved
    request: Request | None
    call: Call | None

    @property
    def text(self) -> str:
        return self.event.reason if isinstance(self.event, e.ApprovalResolved) else self.event.text

    @property
    def edit(self) -> str:
        return self.event.arguments if isinstance(self.event, e.ApprovalResolved) else ""


def answered_by(event: e.Resolved) -> str:
    """Who closed a request, with all who had approved if it was allowed: "ann, bo and cy"."""
    is_agreed = event.decision == "allow" and not still_needed(event.requirements)
    voters = voters_of(event.requirements) if is_agreed else []
    *others, last = [*(it.name for it in voters if not it.is_named(event.by)), event.by]
    return " and ".join(filter(None, [", ".join(others), last]))
