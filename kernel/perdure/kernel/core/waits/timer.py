"""A call waits until a time, or for a signal or a callback with that time as its limit."""

from typing import Literal

from perdure.kernel import events as e
from perdure.kernel.core.state import Call, Signal, State, Wait
from perdure.kernel.core.waits.kind import Kind


class TimerKind(Kind[e.WaitStarted, e.WaitEnded]):
    name = "timer"

    def on_open(self, state: State, call: Call, opened: e.WaitStarted) -> None:
        call.phase = "parked"
        call.versions.add(opened.fingerprint)

    def on_close(self, state: State, call: Call | None, opened: e.WaitStarted, closed: e.WaitEnded) -> None:
        if call and closed.signal_seq:
            call.received[opened.id] = _queue(state, call, opened).pop(closed.signal_seq).event.data

    def result(self, state: State, opened: e.WaitStarted) -> e.WaitEnded | None:
        """The oldest signal that came in time, however late the session looks."""
        call = state.calls[opened.call_id]
        if call.result or state.is_giving_up(opened.call_id):
            return None  # The signal is left for a call that can use it.
        deadline = state.waits[opened.id].deadline
        for seq, signal in _queue(state, call, opened).items() if opened.topic else ():
            arrived = signal.event.time - (state.clock_offset_s - signal.clock_offset_s)
            if signal.event.topic == opened.topic and (deadline is None or arrived <= deadline):
                return e.WaitEnded(opened.id, opened.call_id, "signalled", seq)
        return None

    def due(
        self, state: State, wait: Wait, opened: e.WaitStarted, call_is_running: bool
    ) -> e.WaitEnded | None:
        call = state.calls[wait.call_id]
        if call.result or call.wait is not wait:
            return self.ending(opened, "withdrawn")
        is_steered = any(queued.entry.origin == "user" and not queued.follow_up for queued in state.queue)
        if (
            opened.ends_on_steer
            and is_steered
            and not (wait.call_id in state.tasks or state.is_giving_up(wait.call_id))
        ):
            return e.WaitEnded(wait.id, wait.call_id, "interrupted")
        return None

    def ending(self, opened: e.WaitStarted, why: Literal["expired", "withdrawn"]) -> e.WaitEnded:
        return e.WaitEnded(opened.id, opened.call_id, why)


def _queue(state: State, call: Call, opened: e.WaitStarted) -> dict[int, Signal]:
    return call.signals if opened.kind == "callback" else state.signals
