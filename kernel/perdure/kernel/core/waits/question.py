"""A tool, or a layer around it, waits for a person to answer its question."""

from perdure.kernel import events as e
from perdure.kernel.core.commands import Answer
from perdure.kernel.core.state import Call, Shown, State, Wait
from perdure.kernel.core.waits.kind import InputRequestKind
from perdure.kernel.types.errors import RefusedError


class QuestionKind(InputRequestKind):
    name = "question"

    def on_open(self, state: State, call: Call, opened: e.InputRequest) -> None:
        if call.retry_safe or not call.started:  # Any other waits in memory.
            call.phase = "parked"

    def answer(self, state: State, wait: Wait, opened: e.InputRequest, answer: Answer) -> list[e.StoredEvent]:
        if answer.allow and not answer.text.strip():
            raise RefusedError("invalid", f"request {wait.id} is a question; answer it with text")
        return super().answer(state, wait, opened, answer)

    def due(
        self, state: State, wait: Wait, opened: e.InputRequest, call_is_running: bool
    ) -> e.StoredEvent | None:
        """Withdraw a question that its tool has stopped waiting for, or was waiting for in memory."""
        call = state.calls.get(wait.call_id)
        if call is None or call.result or call.wait is not wait or (call.started and not call_is_running):
            return self.ending(opened, "withdrawn")
        return None


def answers_to(call: Call) -> list[tuple[e.InputRequest, e.InputResolved]]:
    return [
        (wait.payload, wait.result)
        for wait in call.closed("question")
        if isinstance(wait.payload, e.InputRequest) and isinstance(wait.result, e.InputResolved)
        if wait.result.decision != "withdrawn"
    ]


def shown_with_question(call: Call) -> Shown | None:
    """The arguments that a call had when it last parked on a question, if they were not the logged ones."""
    waits = [*call.closed("question"), *([call.wait] if call.wait and call.wait.kind == "question" else [])]
    asked = waits[-1].payload if waits else None
    return (
        Shown(asked.arguments, asked.fingerprint)
        if isinstance(asked, e.InputRequest) and asked.arguments
        else None
    )
