"""Talking to a run while it goes on."""

import threading
from dataclasses import replace

from perdure.kernel.core.commands import Cancel, Send, SessionCommand
from perdure.kernel.core.handle import checked_input
from perdure.kernel.core.limits import QUEUED_INPUTS_MAX
from perdure.kernel.runtime.session import Session
from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.messages import Input, to_message


class SteerController:
    """Pass one to `Agent.run` or `Agent.send` as `steer`, then use it from any task or thread.

    What it is given while no run is under way is kept for its next one.
    """

    def __init__(self) -> None:
        self._session: Session | None = None
        self._held: list[SessionCommand] = []
        self._lock = threading.Lock()

    def steer(self, input: Input) -> None:
        """Add input before the next model call. If the last is under way, the run takes another turn."""
        self._post(Send(checked_input(to_message(input)), "steer"))

    def follow_up(self, input: Input) -> None:
        """Add input for when the run would otherwise stop."""
        self._post(Send(checked_input(to_message(input)), "follow_up"))

    def abort(self, *, withdraw: bool = False) -> None:
        """Stop the run and its tasks at once, keeping any text that the model has written.

        Input that the model has not been given yet goes to the next run, unless `withdraw` takes it back.
        """
        self._post(Cancel(withdraw=withdraw))

    def attach(self, session: Session | None) -> None:
        """For perdure's own code: pass input on to this session, or hold it."""
        with self._lock:
            self._session, held, self._held = session, self._held, []
        for command in held:
            self._post(command)

    def _post(self, command: SessionCommand) -> None:
        with self._lock:
            session = self._session
            if session is None:
                return self._hold(command)
        if not session.thread.is_current:  # The run may have ended by the time that its thread gets to this.
            return session.thread.call(lambda: self._post(command))
        if isinstance(command, Send) and command.message.documents:
            command = replace(command, keeps_documents=session.host.plan_for(session.state).keeps_documents)
        if refusal := session.commands.post(command).refusal:
            raise refusal

    def _hold(self, command: SessionCommand) -> None:
        if len(self._held) >= QUEUED_INPUTS_MAX:
            raise RefusedError("limit", f"{QUEUED_INPUTS_MAX} inputs are already queued, which is the limit")
        self._held.append(command)
