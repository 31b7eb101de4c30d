"""Events about a session as a whole: its agent, its history and its context."""

from dataclasses import field
from typing import ClassVar, Literal

from perdure.kernel.events.base import CommandEvent, Event
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import NO_USAGE, Usage
from perdure.kernel.types.model import ToolSpec
from perdure.kernel.types.users import User
from perdure.kernel.types.view import Splice


@frozen
class SessionCreated(CommandEvent):
    """The first event of a hosted session. A subagent's names its ancestors, the root first."""

    type: ClassVar[Literal["session_created"]] = "session_created"
    agent: str
    ancestors: tuple[str, ...] = ()
    ancestor_agents: tuple[str, ...] = ()
    parent_call_id: str = ""
    recording: str = ""  # A captured session to play back in place of real tools, as JSON text.
    model: str = ""  # Set when it overrides the agent's.
    user: User | None = None
    context: str = ""  # A JSON object from a trusted backend. Neither the model nor the user is shown it.
    labels: tuple[str, ...] = ()  # Each is `key=value`.
    title: str = ""


@frozen
class Configured(Event):
    """The model, system prompt and tools of the requests that follow. Logged whenever they change."""

    type: ClassVar[Literal["configured"]] = "configured"
    model: str
    codec: str
    system: str
    tools: tuple[ToolSpec, ...]
    digest: str


@frozen
class Reconfigured(CommandEvent):
    """Someone changed the session's agent, model or budget, from its next turn. Empty means unchanged."""

    type: ClassVar[Literal["reconfigured"]] = "reconfigured"
    agent: str = ""
    model: str = ""
    max_tokens: int | None = None
    max_cost_usd: float | None = None


@frozen
class Forked(CommandEvent):
    """The events before this one are a copy of `source` up to `at_seq`. The fork starts idle."""

    type: ClassVar[Literal["forked"]] = "forked"
    source: str
    at_seq: int


@frozen
class Rewound(CommandEvent):
    """The model's view went back to what it was at `to_seq`."""

    type: ClassVar[Literal["rewound"]] = "rewound"
    to_seq: int
    splices: tuple[Splice, ...] = ()
    working_state: str = ""


@frozen
class Hidden(CommandEvent):
    """The model no longer sees what event `target_seq` said.

    If it was `withdrawn`, that event queued input which was taken back before the model read it.
    """

    type: ClassVar[Literal["hidden"]] = "hidden"
    target_seq: int
    withdrawn: bool = False


@frozen
class CompactionRequested(CommandEvent):
    """Someone asked for a compaction before the next turn."""

    type: ClassVar[Literal["compaction_requested"]] = "compaction_requested"
    instructions: str = ""


@frozen
class Compaction(Event):
    """The model's view changed by `splices`, which touch the events from `first_seq` to `last_seq`.

    `usage` is what a summary cost, and `model` wrote it. `working_state` is `None` when the planner's notes
    are unchanged.
    """

    type: ClassVar[Literal["compaction"]] = "compaction"
    splices: tuple[Splice, ...] = ()
    reason: Literal["pressure", "overflow", "requested"] = "pressure"
    first_seq: int = 0
    last_seq: int = 0
    tokens_before: int = 0
    tokens_after: int = 0
    usage: Usage = NO_USAGE
    working_state: str | None = None
    model: str = ""


@frozen
class ContextStatus(Event):
    """The context engine acted, and went down to `level`."""

    type: ClassVar[Literal["context_status"]] = "context_status"
    level: int
    tokens: int
    window: int


@frozen
class Diagnostic(CommandEvent):
    """Something that a person may want to know. The model never sees it."""

    type: ClassVar[Literal["diagnostic"]] = "diagnostic"
    message: str
    code: str = ""
    level: Literal["info", "warning", "error"] = "info"


@frozen
class Feedback(CommandEvent):
    """Someone scored the reply at `target_seq`. Each author's latest stands. The model never sees it."""

    type: ClassVar[Literal["feedback"]] = "feedback"
    informational: ClassVar[bool] = True
    target_seq: int
    score: float
    comment: str = ""


@frozen
class Custom(Event):
    """An event of a tool's or a middleware's own. The session remembers the last `data` of each `name`."""

    type: ClassVar[Literal["custom"]] = "custom"
    name: str
    data: str = ""


@frozen
class UnknownEvent(Event):
    """An event from a newer version. Unless it is `informational`, this version won't run the session."""

    type: ClassVar[Literal["unknown"]] = "unknown"
    informational: bool = False
    body: bytes = field(default=b"", repr=False)
