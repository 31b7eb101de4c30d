"""A call waits for a child session. The wait outlasts a cancelled call, so that the child's cost counts."""

from perdure.kernel import events as e
from perdure.kernel.core.state import Call, State
from perdure.kernel.core.waits.kind import Kind


class SubagentKind(Kind[e.SubagentStarted, e.SubagentCompleted]):
    name = "subagent"

    def on_open(self, state: State, call: Call, opened: e.SubagentStarted) -> None:
        call.phase = "parked"
        state.children_started += 1

    def on_close(
        self, state: State, call: Call | None, opened: e.SubagentStarted, closed: e.SubagentCompleted
    ) -> None:
        state.spend(closed.usage)
        state.unmetered_calls += closed.unmetered_calls
