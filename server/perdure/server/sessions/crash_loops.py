"""Finding the session that keeps killing its daemon, without blaming those that died beside it.

Every session on a daemon counts its death as a takeover, until the session makes progress. As the count
rises, sessions are resumed further apart: some at a time, then one at a time beside the replica's other
work, then alone on the replica. Only a death there gets a session stopped.
"""

import math
import time
from collections.abc import Iterator, Sequence

from perdure.kernel import State, StoredEvent, ToolCall, ToolResultBlock
from perdure.kernel.internal import Session
from perdure.storage.commits.takeovers import TAKEOVERS_ISOLATED, TAKEOVERS_TRUSTED
from perdure.storage.replicas.lease import Lease

_GROUP_TAKEOVERS = TAKEOVERS_TRUSTED + 1
_GROUP_SIZE = 16
_PROBE_S = 10.0  # So that one long tool does not keep the others waiting.
_PROBE_GROWTH = 3  # For each death after an isolation that proved too short.
_PROBE_S_MAX = 600.0
_ISOLATION_GAP_S = 60.0  # After one that ran out of time, so that a replica mostly serves everyone.
_FORGIVEN_AFTER_S = 600.0


class CrashLoopDetector:
    """The sessions that this replica is probing. A probe ends with progress, a release or time."""

    def __init__(self) -> None:
        self.isolated: Lease | None = None  # While there is one, the replica runs nothing else.
        self._until: dict[Lease, float] = {}
        self._may_isolate_at = 0.0

    @property
    def is_probing(self) -> bool:
        return bool(self._until)

    def add(self, lease: Lease) -> None:
        if lease.takeovers > TAKEOVERS_TRUSTED:
            self._until[lease] = time.monotonic() + _PROBE_S
        if lease.takeovers >= TAKEOVERS_ISOLATED and time.monotonic() >= self._may_isolate_at:
            self.isolated, self._until[lease] = lease, math.inf

    async def begin_isolation(self, lease: Lease, *, alone: bool) -> None:
        """Start the clock on the `isolated` session. If it is not `alone`, it is tried beside the others."""
        probe_s = _PROBE_S
        if alone:
            await lease.mark_alone()
            probe_s = min(probe_s * _PROBE_GROWTH ** (lease.takeovers - TAKEOVERS_ISOLATED), _PROBE_S_MAX)
        else:
            self._give_up_isolating()
        if lease in self._until:
            self._until[lease] = time.monotonic() + probe_s

    async def end_probes(self) -> None:
        for lease, end in list(self._until.items()):
            if lease.takeovers and lease.epoch is not None:
                if time.monotonic() < end:
                    continue
                await lease.mark_survived()  # Before anything else may run beside it.
                if lease is self.isolated:
                    self._give_up_isolating()
            del self._until[lease]
            if lease is self.isolated:
                self.isolated = None

    def free_slots(self) -> Iterator[tuple[int, int, int | None]]:
        """How many to claim, and their least and most takeovers. The most come first. Claim between items."""
        if not self._until:
            yield 1, _GROUP_TAKEOVERS + 1, None
        if all(lease.takeovers <= _GROUP_TAKEOVERS for lease in self._until):
            yield _GROUP_SIZE - len(self._until), _GROUP_TAKEOVERS, _GROUP_TAKEOVERS

    def _give_up_isolating(self) -> None:
        self.isolated, self._may_isolate_at = None, time.monotonic() + _ISOLATION_GAP_S


class Progress:
    """What shows that a session which was taken over did not cause its owner's death.

    Each tool that was running then must complete a call, since a model may well call a harmless tool
    between two calls of a deadly one. A call that has only ever failed must itself complete.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._forgiven_at = time.monotonic() + _FORGIVEN_AFTER_S
        state = session.state
        interrupted = [each.call for each in state.calls.values() if each.started and not each.result]
        self._unproven = {
            (call.name, call.arguments if _has_only_failed(state, call) else None) for call in interrupted
        }

    def is_in(self, events: Sequence[StoredEvent]) -> bool:
        """Judge events among which is a known tool result, or the end of a step or a run."""
        for event in events:
            if event.type == "done":
                return True
            if event.type == "step_ended" and (stepping := self._session.state.calls.get(event.call_id)):
                self._unproven.discard((stepping.call.name, None))
            if event.type == "tool_result" and event.status == "completed":
                self._unproven.discard((event.name, None))
                if call := _calls_in_view(self._session.state).get(event.call_id):
                    self._unproven.discard((call.name, call.arguments))
        return not self._unproven or time.monotonic() > self._forgiven_at


def _calls_in_view(state: State) -> dict[str, ToolCall]:
    return {call.id: call for message in state.view.messages for call in message.tool_calls}


def _has_only_failed(state: State, call: ToolCall) -> bool:
    calls = _calls_in_view(state).values()
    same = {each.id for each in calls if (each.name, each.arguments) == (call.name, call.arguments)}
    failed = [
        block.is_error
        for message in state.view.messages
        for block in message.content
        if isinstance(block, ToolResultBlock) and block.call_id in same
    ]
    return bool(failed) and all(failed)
