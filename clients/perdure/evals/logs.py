"""A session's log together with its subagents' logs: all that any result file is made from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from perdure.client import Client, RefusedError
from perdure.kernel import NO_USAGE, Usage, events as e

RECORDED_MODEL = "recorded"

_Spending: TypeAlias = e.ModelCallStart | e.ModelCallEnd | e.Compaction | e.SubagentCompleted


@dataclass(frozen=True, slots=True)
class SessionLog:
    """Stored events, and by session id the logs of the subagents that they started.

    Events up to `after_seq` only set the scene: the agent, the model and the workspace's files.
    """

    session: str = ""
    history: Sequence[e.StoredEvent] = ()
    children: Mapping[str, "SessionLog"] = field(default_factory=dict)
    after_seq: int = 0

    @property
    def events(self) -> list[e.StoredEvent]:
        return [event for event in self.history if event.seq > self.after_seq]

    @property
    def agent(self) -> str:
        named = [it.agent for it in self.history if isinstance(it, e.SessionCreated | e.Reconfigured)]
        return next(filter(None, reversed(named)), "")

    @property
    def model(self) -> str:
        named = [it.model for it in self.history if isinstance(it, e.SessionCreated | e.Configured)]
        return next(filter(None, reversed(named)), "")

    @property
    def is_configured(self) -> bool:
        """Whether its model was ready to be called. Until then `model` may be only a name from the config."""
        return any(isinstance(event, e.Configured) for event in self.history)

    @property
    def usage(self) -> Usage:
        """What was spent, with summaries and subagents. A fork does not pay for its source."""
        spent = (it.usage for _, it in self._spending() if not isinstance(it, e.ModelCallStart))
        return sum(spent, NO_USAGE)

    @property
    def unpriced_models(self) -> list[str]:
        """Those whose tokens `usage.cost_usd` leaves out."""
        spent = ((model, it.usage) for model, it in self._spending() if not isinstance(it, e.ModelCallStart))
        return list(dict.fromkeys(model for model, it in spent if it.total_tokens and it.cost_usd is None))

    @property
    def is_usage_incomplete(self) -> bool:
        """Whether a call to a real model was cut short, or did not say what it used."""
        events = [event for model, event in self._spending() if model != RECORDED_MODEL]
        ends = [it for it in events if isinstance(it, e.ModelCallEnd) and (it.error or it.usage.total_tokens)]
        return len(ends) < sum(isinstance(it, e.ModelCallStart) for it in events)

    @property
    def startup_s(self) -> float:
        """How long the first run waited for its model and tools to be ready."""
        began = next((it.time for it in self.history if isinstance(it, e.RunStart)), None)
        ready = next((it.time for it in self.history if isinstance(it, e.Configured)), None)
        return max(ready - began, 0.0) if began and ready else 0.0

    @property
    def done(self) -> e.Done | None:
        """How the last run ended, or `None` if there was none or it is still open."""
        edges = [event for event in self.events if isinstance(event, e.RunStart | e.Done)]
        return edges[-1] if edges and isinstance(edges[-1], e.Done) else None

    def since(self, earlier: "SessionLog") -> "SessionLog":
        """What is new since `earlier`, a shorter copy of this log, in subagents too."""
        children = {id: it.since(earlier.children.get(id, SessionLog())) for id, it in self.children.items()}
        return replace(self, children=children, after_seq=len(earlier.history))

    def family(self) -> Iterator["SessionLog"]:
        """This log, and those of its subagents at any depth."""
        yield self
        for child in self.children.values():
            yield from child.family()

    def _spending(self) -> Iterator[tuple[str, _Spending]]:
        """Each with its model. A subagent's total stands in only if its own log is gone."""
        forked = max((it.seq for it in self.history if isinstance(it, e.Forked)), default=0)
        model, after_seq = "", max(forked, self.after_seq)
        for event in self.history:
            match event:
                case e.Configured():
                    model = event.model
                case e.SubagentStarted() if event.seq > forked and event.session in self.children:
                    yield from self.children[event.session]._spending()
                case e.SubagentCompleted() if event.seq > after_seq and event.session not in self.children:
                    yield "a subagent's model", event
                case e.ModelCallStart() | e.ModelCallEnd() | e.Compaction() if event.seq > after_seq:
                    yield getattr(event, "model", "") or model, event


async def with_children(
    client: Client,
    session: str,
    history: Sequence[e.StoredEvent],
    after_seq: int = 0,
    known: SessionLog | None = None,
) -> SessionLog:
    """Read the logs of the subagents started after `after_seq`, leaving out any that no longer exists.

    What is `known` from an earlier reading is not read again.
    """
    children = {}
    for event in history:
        if isinstance(event, e.SubagentStarted) and event.seq > after_seq:
            old = known.children.get(event.session) if known else None
            read = old.history if old else ()
            try:
                events = (*read, *await client.log(event.session, len(read)))
            except RefusedError as error:
                if error.code != "not_found":
                    raise
            else:
                children[event.session] = await with_children(client, event.session, events, known=old)
    return SessionLog(session, history, children, after_seq)
