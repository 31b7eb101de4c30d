"""What was seen from outside the log during one simulation, for the checkers to hold against it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Ack(NamedTuple):
    session: str
    command_id: str
    seq: int


class ToolRun(NamedTuple):
    session: str
    call_id: str
    tool: str
    input: dict
    key: str
    head: int  # How much of the log was durable as the tool began.
    agent: str  # The name of the config that it ran under.


class RemoteRun(NamedTuple):
    """A `ToolRun` on a worker."""

    session: str
    call_id: str
    tool: str
    input: dict
    key: str
    head: int
    agent: str
    offer: str
    claim: str


class ModelCall(NamedTuple):
    session: str
    start_seq: int
    request: object


class Stream(NamedTuple):
    """The events that one open session showed its viewers, from `after_seq` on."""

    session: str
    after_seq: int
    events: list


@dataclass
class History:
    logs: dict = field(default_factory=dict)
    commands: dict = field(default_factory=dict)  # All that were sent, by id.
    acks: list = field(default_factory=list)
    tool_runs: list = field(default_factory=list)
    remote_runs: list = field(default_factory=list)
    step_runs: list = field(default_factory=list)
    seen: list = field(default_factory=list)  # What the passes of resumable tools got.
    model_calls: list = field(default_factory=list)
    streams: list = field(default_factory=list)
    deltas: list = field(default_factory=list)  # (session, delta, the log's head at the time)
    released: dict = field(default_factory=dict)  # Each session as its last owner had it.
    resident: list = field(default_factory=list)  # Sessions that a replica still held at the end.
    snapshots_loaded: int = 0
    tasks_left: int = 0
    livelocked: bool = False
    errors: list = field(default_factory=list)  # Exceptions that no injected fault explains.
    faults: Counter = field(default_factory=Counter)


def reruns_chosen(log, call_id):
    asked = {e.id for e in log if e.type == "input_request" and e.kind == "unknown_outcome"}
    answers = [e for e in log if e.type == "input_resolved" and e.id in asked and e.call_id == call_id]
    return sum(answer.decision == "allow" and not answer.text for answer in answers)
