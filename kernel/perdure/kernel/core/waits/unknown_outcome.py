"""A call that was interrupted waits for a person to record its real result, or to have it run again."""

from perdure.kernel import events as e
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.state import Call, State, Wait
from perdure.kernel.core.waits.kind import InputRequestKind, check_may_allow


class UnknownOutcomeKind(InputRequestKind):
    name = "unknown_outcome"

    def on_open(self, state: State, call: Call, opened: e.InputRequest) -> None:
        """The call stays `started`, since it may have had its effect."""

    def on_close(
        self, state: State, call: Call | None, opened: e.InputRequest, closed: e.InputResolved
    ) -> None:
        if call and _runs_again(closed):
            call.phase = "ready"

    def answer(self, state: State, wait: Wait, opened: e.InputRequest, answer: Answer) -> list[e.StoredEvent]:
        if answer.allow and not answer.text:  # To have a call run again is to allow it.
            check_may_allow(state, wait, answer)
        return super().answer(state, wait, opened, answer)


def settlement_of(call: Call) -> e.InputResolved | None:
    """The answer that ends an interrupted call without running it again."""
    for wait in call.closed("unknown_outcome"):
        if (
            isinstance(it := wait.result, e.InputResolved)
            and it.decision != "withdrawn"
            and not _runs_again(it)
        ):
            return it
    return None


def _runs_again(answer: e.InputResolved) -> bool:
    return answer.decision == "allow" and not answer.text
