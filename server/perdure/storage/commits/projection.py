"""What events do to a session's row, the pending requests and the outbox.

The result depends on the events alone, and not on how they are cut into appends. So an append needs
no earlier state, and projecting a whole log at once gives what its appends gave one by one.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from perdure.kernel import Usage, User, events as e
from perdure.kernel.internal import TITLE_CHARS_MAX, clean_text, shorten, without_app_context
from perdure.storage.commits.counts import TOKENS, counted_nanousd, counted_tokens

# These leave `active_at` alone. It is indexed, and a step should touch no index of the session's row.
WITHIN_A_STEP = frozenset(
    {
        "turn_start",
        "model_call_start",
        "model_call_end",
        "tool_use",
        "permission_decision",
        "tool_call_start",
        "call_offered",
        "call_claimed",
        "offer_closed",
        "step_started",
        "step_ended",
        "callback_created",
        "tool_result",
        "turn_end",
        "repair",
        "workspace_changed",
        "compaction",
        "context_status",
        "diagnostic",
        "custom",
    }
)
_WITHOUT_EFFECT = (
    WITHIN_A_STEP
    - {"model_call_end", "step_ended", "tool_result", "compaction"}
    - {"call_offered", "call_claimed", "offer_closed"}
)


@dataclass(slots=True)
class Change:
    """The effect of some events. `columns` replace the row's, except that a title, once set, stays."""

    columns: dict[str, Any] = field(default_factory=dict)
    added: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    opened: dict[str, int] = field(default_factory=dict)  # Request id to seq.
    closed: list[str] = field(default_factory=list)  # Requests that earlier events opened.
    waits: dict[str, dict[str, Any]] = field(default_factory=dict)  # For a time or a signal, by id.
    waits_ended: list[str] = field(default_factory=list)  # Those that earlier events started.
    offers: dict[str, dict[str, Any]] = field(default_factory=dict)  # By id: columns to set, or `closed`.
    clock_moved_us: int = 0  # How much nearer the deadlines of those have come.
    announced: list[int] = field(default_factory=list)
    forked: bool = False  # Earlier sums and requests count no more.
    progressed: bool = False
    amended: bool = False  # A request that stays open has a new vote or escalation.


def project(events: Iterable[e.StoredEvent], change: Change | None = None) -> Change:
    """Return the effect of numbered events, carrying on from the `change` of those before them."""
    change = change or Change()
    columns = change.columns
    for event in events:
        if event.type in _WITHOUT_EFFECT and event.seq != 1:
            continue
        if event.seq == 1:
            columns["created_at"] = columns["active_at"] = event.time
        if event.type not in WITHIN_A_STEP and not (event.type == "message" and event.origin == "model"):
            columns["active_at"] = event.time
        match event.type:
            case "model_call_end" | "compaction" | "subagent_completed":
                _spend(change.added, event.usage)
            case "tool_result":
                change.progressed |= event.status != "unknown"
            case "step_ended":
                change.progressed = True
            case "message":
                is_said = event.message.role == "user" and event.origin != "notice"  # Customers see titles.
                if is_said and (title := _title(without_app_context(event.message.text))):
                    columns.setdefault("title", title)
            case "run_start":
                columns.update(runs=event.run, running=True, stopping=False)
            case "done":
                columns.update(running=False, stopping=False, stop_reason=as_column(event.reason))
                change.progressed = True
                change.announced.append(event.seq)
            case "cancel_requested" if not event.task_id:
                columns["stopping"] = True
            case "steer" if event.mode == "interrupt":
                columns["stopping"] = True
            case "approval_request" | "input_request":
                change.opened[as_column(event.id)] = event.seq
                change.added["pending"] += 1
                change.announced.append(event.seq)
            case "approval_resolved" | "input_resolved":
                if change.opened.pop(as_column(event.id), None) is None:
                    change.closed.append(as_column(event.id))
                change.added["pending"] -= 1
                change.announced.append(event.seq)
            case "vote" | "escalated":
                change.announced.append(event.seq)
                change.amended = True
            case "wait_started":
                words = {name: as_column(getattr(event, name)) for name in ("kind", "name", "topic")}
                deadline = None if event.deadline is None else _us(event.deadline)
                change.waits[event.id] = words | {"since_us": _us(event.time), "deadline_us": deadline}
                change.added["pending"] += 1
            case "wait_ended":
                if change.waits.pop(event.id, None) is None:
                    change.waits_ended.append(event.id)
                change.added["pending"] -= 1
            case "call_offered":
                offer = {"pool": event.pool, "digest": event.digest, "time": event.time}
                change.offers[event.id] = offer | {"claim": "", "executor": ""}
            case "call_claimed":
                change.offers.setdefault(event.id, {}).update(claim=event.claim, executor=event.executor)
            case "offer_closed" if not event.late:
                if "digest" not in change.offers.pop(event.id, ()):
                    change.offers[event.id] = {"closed": True}
            case "clock_moved":
                change.clock_moved_us += _us(event.seconds)
                for wait in change.waits.values():
                    wait["deadline_us"] = wait["deadline_us"] and wait["deadline_us"] - _us(event.seconds)
            case "session_created":
                columns["agent"] = as_column(event.agent)
                columns.update(_details(event))
                columns.update(_lineage(event.ancestors, event.ancestor_agents))
            case "configured":
                columns["model"] = as_column(event.model)
            case "reconfigured":
                named = {"agent": event.agent, "model": event.model}
                columns.update({column: as_column(name) for column, name in named.items() if name})
            case "forked":
                columns.update(_lineage((), ()), running=False, stopping=False, stop_reason="")
                columns.update(forked_from=as_column(event.source), forked_at_seq=event.at_seq)
                columns["created_at"] = event.time
                change.opened, change.announced, change.forked = {}, [], True
                change.added.clear()
                change.waits.clear()
                change.offers.clear()
    return change


def _details(created: e.SessionCreated) -> dict[str, Any]:
    user = created.user or User("")
    details = {
        "user_id": as_column(user.id),
        "user_issuer": as_column(user.issuer),
        "labels": [*map(as_column, created.labels)],
        "internal": bool(created.user and created.ancestors),
        "title": as_column(created.title),
    }
    return {name: value for name, value in details.items() if value}


def as_column(text: str) -> str:
    """`text` as a Postgres text column can hold it. The event itself keeps its NULs."""
    return clean_text(text).replace("\0", "\ufffd")


def _us(seconds: float) -> int:
    """Whole numbers add up to the same in any order."""
    return round(seconds * 1e6)


def _title(text: str) -> str:
    start = " ".join(text.lstrip()[: 8 * TITLE_CHARS_MAX].split())
    return as_column(shorten(start, TITLE_CHARS_MAX))


def _lineage(ancestors: tuple[str, ...], agents: tuple[str, ...]) -> dict[str, Any]:
    return {
        "parent": as_column(ancestors[-1]) if ancestors else "",
        "ancestors": [as_column(name) for name in ancestors],
        "ancestor_agents": [as_column(name) for name in agents],
    }


def _spend(added: defaultdict[str, int], usage: Usage) -> None:
    for name in TOKENS:
        added[name] += counted_tokens(getattr(usage, name))
    if (cost := counted_nanousd(usage.cost_usd)) is not None:
        added["cost_nanousd"] += cost
