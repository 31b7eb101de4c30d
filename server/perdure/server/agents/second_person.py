"""Marks the approval requests that whoever started the work may not allow.

The mark is in the log, so it holds on a replica that lacks the agent, and after a switch to another agent.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from perdure.kernel import ApprovalRequest, Middleware, Observer, State, StoredEvent


@dataclass(frozen=True)
class SecondPerson(Middleware):
    """`agents` names those that have the rule. It binds their subagents too."""

    agents: frozenset[str]

    def observe(self, session_id: str) -> Observer:
        return self

    def on_record(self, event: StoredEvent, state: State) -> StoredEvent:
        if isinstance(event, ApprovalRequest) and not self.agents.isdisjoint(lineage(state)):
            return replace(event, second_person=True)
        return event

    def on_commit(self, events: Sequence[StoredEvent], started: float, ended: float) -> None:
        pass

    def close(self) -> None:
        pass


def lineage(state: State) -> tuple[str, ...]:
    """A session's agent, and those of the sessions above it."""
    return (state.agent, *(state.created.ancestor_agents if state.created else ()))
