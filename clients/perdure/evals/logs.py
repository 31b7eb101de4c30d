"""A session's log together with its subagents' logs: all that any result file is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from perdure.client import Client, RefusedError, Transcript
from perdure.kernel import Usage, events as e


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
    def usage(self) -> Usage:
        """What was spent, with summaries and finished subagents. A fork does not pay for its source."""
        return Transcript(self.events).usage

    @property
    def done(self) -> e.Done | None:
        """How the last run ended, or `None` if there was none or it is still open."""
        edges = [event for event in self.events if isinstance(event, e.RunStart | e.Done)]
        return edges[-1] if edges and isinstance(edges[-1], e.Done) else None


async def with_children(
    client: Client, session: str, history: Sequence[e.StoredEvent], after_seq: int = 0
) -> SessionLog:
    """Read the logs of the subagents started after `after_seq`, leaving out any that no longer exists."""
    children = {}
    for event in history:
        if isinstance(event, e.SubagentStarted) and event.seq > after_seq:
            try:
                events = await client.log(event.session)
            except RefusedError as error:
                if error.code != "not_found":
                    raise
            else:
                children[event.session] = await with_children(client, event.session, events)
    return SessionLog(session, history, children, after_seq)
