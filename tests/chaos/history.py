"""What clients were told and what tools did, and the checks of both against the log."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

RECOVERY_S_MAX = 15
DEATHS_MAX = 10
REMOTE = ("wire", "payout", "peek", "transfer")


class Acknowledged(NamedTuple):
    session: str
    command_id: str
    seq: int


class Effect(NamedTuple):
    tool: str
    session: str
    call_id: str
    operation: str


class Recovery(NamedTuple):
    """From the end of a fault, or the start of one that does not end, until a daemon serves again."""

    fault: str
    began: float
    ended: float


@dataclass
class History:
    acknowledged: list = field(default_factory=list)
    refused: set = field(default_factory=set)  # Command ids.
    approved: set = field(default_factory=set)  # Of (session, call id).
    called_back: set = field(default_factory=set)  # Of (session, callback id).
    views: dict = field(default_factory=dict)  # A session, to the events that each of its viewers got.
    texts: list = field(default_factory=list)  # Of (session, a model call's seq, its deltas joined).
    timed_out: list = field(default_factory=list)
    effects: list = field(default_factory=list)
    requests: list = field(default_factory=list)  # Of (plan, number of messages, digest).
    logs: dict = field(default_factory=dict)
    still_due: list = field(default_factory=list)
    differences: list = field(default_factory=list)
    poisons: list = field(default_factory=list)  # Sessions.
    recoveries: list = field(default_factory=list)
    outages: list = field(default_factory=list)  # From and to, of the faults that touch every daemon.

    def events(self, type):
        return [(session, e) for session, log in self.logs.items() for e in log if e.type == type]

    def seconds_outside_outages(self, began, ended):
        return ended - began - sum(max(min(ended, to) - max(began, since), 0) for since, to in self.outages)

    def recovery_times(self):
        return [
            (self.seconds_outside_outages(began, ended), fault) for fault, began, ended in self.recoveries
        ]

    def pauses(self):
        """The time between each two events of a run, with its subagents' among them, and where."""
        families = defaultdict(list)
        for session, log in self.logs.items():
            root = next(iter(log[0].ancestors), session)
            families[root] += [(e.time, e.seq, e.type if session == root else "") for e in log]
        for root, events in families.items():
            is_open = False  # A cancelled subagent may log its end after the run's.
            for (began, seq, kind), (ended, _, _) in itertools.pairwise(sorted(events)):
                if is_open := {"run_start": True, "done": False}.get(kind, is_open):
                    yield (
                        self.seconds_outside_outages(began, ended),
                        f"{root} or a subagent, after event {seq}",
                    )


def lost_or_doubled_commands(history):
    logged = defaultdict(list)
    for session, log in history.logs.items():
        for event in log:
            if getattr(event, "command_id", "") and event.type not in ("session_created", "message"):
                logged[session, event.command_id].append(event.seq)
                if event.command_id in history.refused:
                    yield f"{session}: {event.command_id} was refused, yet is event {event.seq}"
    for session, command_id, seq in history.acknowledged:
        # The command that creates a session is answered with the seq of `session_created`.
        if (found := logged[session, command_id]) != [2 if seq == 1 else seq]:
            yield f"{session}: {command_id} was acknowledged as {seq}, and is at {found}"


def repeated_side_effects(history):
    done = Counter(effect.operation for effect in history.effects if effect.tool not in ("look", "peek"))
    operations = {(it.session, it.call_id): it.operation for it in history.effects if it.tool == "transfer"}
    for session, answer in history.events("input_resolved"):
        done[operations.get((session, answer.call_id))] -= answer.decision == "allow"  # Run it again.
    yield from (f"{operation} was done {times} times" for operation, times in done.items() if times > 1)


def side_effects_that_the_log_belies(history):
    starts = history.events("tool_call_start") + history.events("call_claimed")
    started = {(session, event.call_id) for session, event in starts}
    results = {(session, event.call_id): event for session, event in history.events("tool_result")}
    done = {(effect.session, effect.call_id) for effect in history.effects}
    for call in done:
        if call not in started or call not in results or results[call].status in ("denied", "failed"):
            yield f"{call} had its effect, and the log says {results.get(call)}"
    for call, result in results.items():
        if result.status == "completed" and result.name != "subagent" and call not in done:
            yield f"{call} is logged as completed, and had no effect"


def remote_runs_without_a_claim(history):
    """A claim that was given back does not count: its worker said that the call had not run."""
    released = {(session, e.id) for session, e in history.events("offer_closed") if e.outcome == "released"}
    claims = Counter((s, e.call_id) for s, e in history.events("call_claimed") if (s, e.id) not in released)
    runs = Counter((it.session, it.call_id) for it in history.effects if it.tool in REMOTE)
    yield from (f"{call} ran {runs[call]} times on {claims[call]} claims" for call in runs - claims)


def misjudged_waits(history):
    for session, log in history.logs.items():
        starts = {e.id: e for e in log if e.type == "wait_started"}
        ends = [e for e in log if e.type == "wait_ended"]
        if sorted(end.id for end in ends) != sorted(e.id for e in log if e.type == "wait_started"):
            yield f"{session} has a wait with no end, or with two"
        queued = {e.seq: e for e in log if e.type == "signal_received"}
        for end in (end for end in ends if end.id in starts):
            start = starts[end.id]
            ready = [seq for seq, e in queued.items() if e.topic == start.topic and seq < end.seq]
            ready = [seq for seq in ready if queued[seq].time <= (start.deadline or math.inf)]
            if end.outcome == "signalled" and [end.signal_seq] != ready[:1]:
                yield f"{session}: event {end.seq} took signal {end.signal_seq}, and {ready} were ready"
            if end.outcome == "expired" and (ready or end.time < start.deadline):
                yield f"{session}: event {end.seq} came before its deadline, or passed over {ready}"
            queued.pop(end.signal_seq, None)


def lost_or_doubled_callbacks(history):
    logged = Counter((session, event.topic) for session, event in history.events("signal_received"))
    yield from (f"{each} is logged {logged[each]} times" for each in history.called_back if logged[each] != 1)


def unapproved_calls(history):
    for effect in history.effects:
        if effect.tool in ("refund", "payout") and (effect.session, effect.call_id) not in history.approved:
            yield f"{effect} was approved by nobody"


def changed_model_requests(history):
    digests = defaultdict(set)
    for plan, messages, digest in history.requests:
        digests[plan, messages].add(digest)
    yield from (f"{step} was sent in {len(seen)} forms" for step, seen in digests.items() if len(seen) > 1)


def gaps_or_duplicates_at_viewers(history):
    for session, views in history.views.items():
        log = history.logs.get(session, [])
        for view in views:
            if view != log[: len(view)] or not any(event.type == "done" for event in view):
                yield f"{session}: a viewer got {[event.seq for event in view]} of {len(log)} events"
    for session, seq, text in history.texts:
        start, *later = history.logs[session][seq - 1 :]
        end = next((e for e in later if e.type in ("model_call_start", "model_call_end")), None)
        finished = end and end.type == "model_call_end" and end.finish_reason != "interrupted"
        whole = next(e.message.text for e in later if e.type == "message") if finished else text
        if start.type != "model_call_start" or not whole.startswith(text):
            yield f"{session}: the deltas of event {seq} came to {text!r}, and its message is {whole!r}"


def stuck_or_failed_runs(history):
    yield from (f"{session}: a run did not end in time" for session in history.timed_out)
    yield from (f"{session} never came to rest" for session in history.still_due)
    for session, log in history.logs.items():
        count = Counter(event.type for event in log)
        if count["run_start"] != count["done"] or count["tool_use"] != count["tool_result"]:
            yield f"{session} has a run or a call with no end, or with two"
        if count["call_offered"] != sum(event.type == "offer_closed" and not event.late for event in log):
            yield f"{session} has an offer with no end, or with two"
    for session, done in history.events("done"):
        if done.reason not in ("stop", "aborted") and session not in history.poisons:
            yield f"{session}: {done}"


def misjudged_sessions(history):
    condemned = {session for session, error in history.events("error") if error.kind == "CrashLoop"}
    yield from (f"{session} was condemned, and is innocent" for session in condemned - set(history.poisons))
    deaths = Counter(effect.session for effect in history.effects if effect.tool == "crash")
    for session in history.poisons:
        if session not in condemned or deaths[session] > DEATHS_MAX:
            yield f"{session} killed {deaths[session]} daemons, and was condemned: {session in condemned}"


def slow_recoveries(history):
    for seconds, fault in history.recovery_times():
        if seconds > RECOVERY_S_MAX:
            yield f"it took {seconds:.1f} s to serve again after the fault: {fault}"


def stalled_runs(history):
    yield from (
        f"{where}: {seconds:.1f} s" for seconds, where in history.pauses() if seconds > RECOVERY_S_MAX
    )


def projections_that_differ(history):
    yield from map(str, history.differences)


CHECKS = (
    lost_or_doubled_commands,
    repeated_side_effects,
    side_effects_that_the_log_belies,
    remote_runs_without_a_claim,
    misjudged_waits,
    lost_or_doubled_callbacks,
    unapproved_calls,
    changed_model_requests,
    gaps_or_duplicates_at_viewers,
    stuck_or_failed_runs,
    misjudged_sessions,
    slow_recoveries,
    stalled_runs,
    projections_that_differ,
)


def violations(history):
    return {check.__name__.replace("_", " "): list(check(history)) for check in CHECKS}
