"""`t`, which an eval's function is given."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import replace
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeAlias, TypeVar

from perdure.client import CommandResult, PendingRequest
from perdure.evals.diff import Diff, workspace_diff
from perdure.evals.driver import Driver
from perdure.evals.errors import EvalError
from perdure.evals.judge import Judge
from perdure.evals.matchers import Matcher, Text, contains, fits_partly, label, shown
from perdure.evals.results import Assertion, Attempt
from perdure.evals.scope import Scope, Turn
from perdure.evals.stream import Json
from perdure.kernel import ImageBlock, events as e
from perdure.kernel.internal import transcript

_Where = Mapping[str, Any] | Text | None
_P = ParamSpec("_P")
_R = TypeVar("_R")
_Action: TypeAlias = Callable[Concatenate["Eval", _P], Coroutine[Any, Any, _R]]


class Stop(BaseException):
    """Ends an eval's function early. It passes through the function's own `except Exception`."""


def _needs_await(method: _Action[_P, _R]) -> _Action[_P, _R]:
    @functools.wraps(method)
    def noted(t: "Eval", /, *args: _P.args, **kwargs: _P.kwargs) -> Coroutine[Any, Any, _R]:
        action = method(t, *args, **kwargs)
        t._actions.append((action, f"t.{method.__name__}(...) on line {t._line()}"))
        return action

    return noted


def require_awaited(t: "Eval") -> None:
    """An eval of what the agent must not do would pass if its message was never sent."""
    forgotten = [it for it in t._actions if inspect.getcoroutinestate(it[0]) == inspect.CORO_CREATED]
    for action, _ in forgotten:
        action.close()
    if forgotten:
        raise EvalError(f"{forgotten[0][1]} never ran. Put `await` before it.")


class Eval(Scope):
    """One attempt's session with the agent. Its assertions cover all that has happened so far.

    Sending and answering return once the agent has finished, or waits for a person.
    """

    def __init__(self, driver: Driver, attempt: Attempt) -> None:
        super().__init__(attempt, driver.log)
        self._driver = driver
        self._actions: list[tuple[Coroutine[Any, Any, object], str]] = []
        self.session = driver.session
        self.client = driver.client
        """For whatever else the daemon's API can do with `session`."""
        self.judge = Judge(self, self._note, driver.client, driver.trial.judge)

    # Talking to the agent

    @_needs_await
    async def send(self, *content: str | ImageBlock) -> Turn:
        """Send a message. If the session is waiting for a person, it is a steer."""
        await self._driver.open()
        await self._driver.settle((await self.client.start(content, session=self.session)).seq)
        return self._turn()

    @_needs_await
    async def approve(
        self,
        tool: str | None = None,
        *,
        where: _Where = None,
        input: Mapping[str, Any] | None = None,
        always: e.Always = "",
    ) -> Turn:
        """Approve the first call that waits, or the first of `tool`, whose arguments include `where`.

        `input` replaces its arguments. If no such call waits, the eval fails here.
        """
        request = self._waiting("approve", tool, where, ("approval", "unknown_outcome", "budget"))
        return await self._answered(
            request, await self.client.approve(request.id, input=input, always=always)
        )

    @_needs_await
    async def deny(self, tool: str | None = None, *, where: _Where = None, reason: str = "") -> Turn:
        """Deny a call or decline a question, chosen as by `approve`. The model reads `reason`."""
        request = self._waiting("deny", tool, where, ("approval", "question", "unknown_outcome", "budget"))
        return await self._answered(request, await self.client.deny(request.id, reason))

    @_needs_await
    async def answer(self, text: str, *, where: Text | None = None) -> Turn:
        """Answer the first question that waits, or the first whose prompt contains `where`."""
        request = self._waiting("answer", None, where, ("question", "unknown_outcome"))
        return await self._answered(request, await self.client.answer(request.id, text))

    @_needs_await
    async def cancel(self) -> Turn:
        """Stop a run that is waiting for a person."""
        await self._driver.open()
        await self._driver.stop()
        return self._turn()

    def replay(self, recording: Sequence[Json], *, ignore: Sequence[str] = ()) -> None:
        """Take tool results from a recording, and replies too unless the run is `--live`. Call it first.

        The eval fails where the run leaves the recording. `ignore` names what may differ in a call:
        `"input.NAME"` for an argument, or `"result"`.
        """
        if self._driver.is_open:
            raise EvalError("t.replay must come before the first message")
        ignore = [ignore] if isinstance(ignore, str) else ignore
        if unknown := [name for name in ignore if name != "result" and not name.startswith("input.")]:
            raise EvalError(f'ignore takes "result" and "input.NAME", not {unknown[0]!r}')
        live = self._driver.trial.live or bool(self._driver.trial.model)
        self._driver.recording = {"steps": list(recording), "live": live, "ignore": list(ignore)}
        if not live:
            self._attempt.model = "recorded"

    # Looking at the session

    @property
    def context(self) -> str:
        """The conversation as the model would read it now, after any compaction."""
        return "\n".join(transcript(self._driver.state.view.messages))

    @_needs_await
    async def run_command(self, command: str, *, timeout_s: float = 120.0) -> CommandResult:
        """Run a shell command in the idle session's workspace, in its agent's sandbox."""
        await self._driver.open()
        return await self.client.run_command(self.session, command, timeout_s=timeout_s)

    @property
    def diff(self) -> Diff:
        """How the agent has changed its workspace: `diff.get(path)` and `diff.patch(path)` read one file."""
        return workspace_diff(self.log)

    def file_changed(self, path: str) -> Assertion:
        """The agent added or changed this file."""
        changed = self.diff.changed
        return self._holds(f"file_changed({path})", path in changed, f"changed: {shown([*changed])}")

    def file_deleted(self, path: str) -> Assertion:
        deleted = self.diff.deleted
        return self._holds(f"file_deleted({path})", path in deleted, f"deleted: {shown(deleted)}")

    def not_in_diff(self, unwanted: Text) -> Assertion:
        """It is in no changed file's path, and nowhere in such a file's final text."""
        diff = self.diff
        files = dict.fromkeys(diff.deleted, "") | diff.changed
        found = [path for path, text in files.items() if contains(path, unwanted) or contains(text, unwanted)]
        return self._holds(f"not_in_diff({label(unwanted)})", not found, f"found in {shown(found)}")

    # Ending early

    def require(self, value: Any, matcher: Matcher) -> Assertion:
        """`check`, but a miss ends the eval at once."""
        if not (assertion := self.check(value, matcher).gate()).passed:
            raise Stop
        return assertion

    def skip(self, reason: str) -> NoReturn:
        self._attempt.skip_reason = reason or "no reason given"
        raise Stop

    def _waiting(self, verb: str, tool: str | None, where: _Where, kinds: Sequence[str]) -> PendingRequest:
        for request in self.pending:
            if request.kind in kinds and tool in (None, request.tool) and _fits(request, where):
                return request
        self._holds(f"{verb}({tool or ''})", False, f"no such request waits; {self._standing()}")
        raise Stop

    async def _answered(self, request: PendingRequest, seq: int) -> Turn:
        await self._driver.settle_after_answer(request, seq)
        return self._turn()

    def _turn(self) -> Turn:
        seen, self.log, self.pending = len(self.log.history), self._driver.log, self._driver.pending
        turn = Turn(self._attempt, replace(self.log, after_seq=seen), self.pending)
        inputs = (it for it in turn.log.events if isinstance(it, e.MessageEvent | e.Steer | e.Resolved))
        if (sent := next(inputs, None)) and (line := self._line()):
            self._attempt.sent_at[sent.seq] = line
        for event in turn.log.events:
            if isinstance(event, e.ErrorEvent):
                self._on_error(event)
        return turn

    def _on_error(self, error: e.ErrorEvent) -> None:
        """Otherwise an eval of what the agent must not do would pass whenever its model was down."""
        if error.kind == "LeftRecording":
            raise Stop
        if (recording := self._driver.recording) is None or recording["live"]:
            raise EvalError(f"the run failed: {error.message}")


def _fits(request: PendingRequest, where: _Where) -> bool:
    if where is None or isinstance(where, Mapping):
        return fits_partly(request.input, where or {})
    return isinstance(request.event, e.InputRequest) and contains(request.event.prompt, where)
