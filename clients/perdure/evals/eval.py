"""`t`, which an eval's function is given."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Mapping, Sequence
from datetime import timedelta
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeAlias, TypeVar

from perdure.client import CommandResult, PendingRequest
from perdure.evals.diff import NOT_RECORDED, Diff, workspace_diff
from perdure.evals.driver import Driver
from perdure.evals.errors import EvalError
from perdure.evals.judge import Judge
from perdure.evals.logs import RECORDED_MODEL
from perdure.evals.matchers import Matcher, Text, contains, fits_partly, label, shown
from perdure.evals.results import Assertion, Attempt
from perdure.evals.scope import Scope, Turn, lasting
from perdure.evals.stream import Json
from perdure.evals.workspace import how_it_ended
from perdure.kernel import DocumentBlock, ImageBlock, events as e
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


def fail_if_left_waiting(t: "Eval") -> None:
    """An eval of what the agent must not do would pass if the agent slept before doing it."""
    latest = t._attempt.assertions[t._made_before_last_turn :]
    if t._driver.state.run and t.waits and not any(it.name.startswith("waiting_for(") for it in latest):
        remedy = "End the wait, or assert t.waiting_for(...) if the eval should stop here."
        t._holds("not_left_waiting", False, f"the eval has ended, but {t._standing()}. {remedy}")


async def judge_again(t: "Eval") -> None:
    """What was ruled out after the last turn must still hold, whatever a task or `t.client` did since."""
    if not (t._driver.is_open and t._lasting):
        return
    t.log = await t._driver.whole_log()
    for assertion, again in t._lasting:
        later = again()
        t._attempt.assertions.pop()
        if later.score < assertion.score:
            assertion.score, assertion.detail = later.score, f"by the end of the eval: {later.detail}"


class Eval(Scope):
    """One attempt's session with the agent. Its assertions cover all that has happened so far.

    Sending and answering return once the agent has finished, or can only wait.
    """

    def __init__(self, driver: Driver, attempt: Attempt) -> None:
        super().__init__(attempt, driver.log)
        self._driver = driver
        self._actions: list[tuple[Coroutine[Any, Any, object], str]] = []
        self._made_before_last_turn = 0  # How many assertions.
        self.session = driver.session
        self.client = driver.client
        """For whatever else the daemon's API can do with `session`."""
        self.judge = Judge(self, self._note, driver.client, driver.trial.judge)

    # Talking to the agent

    @_needs_await
    async def send(self, *content: str | ImageBlock | DocumentBlock) -> Turn:
        """Send a message. If the session is waiting, it is a steer."""
        await self._driver.send(content)
        return await self._turn()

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
    async def signal(self, topic: str, data: object = None, *, wake: bool = False) -> Turn:
        """Send a signal, which is kept until a call waits for it. With `wake`, it may start a run instead."""
        await self._driver.signal(topic, data, wake)
        return await self._turn()

    @_needs_await
    async def call_back(self, name: str, data: object = None) -> Turn:
        """Answer the oldest open callback of this name, as a POST would. With none, the eval fails here."""
        calls = [call for call in self._driver.state.calls.values() if not call.result]
        unused = {id for call in calls for id, is_used in call.callbacks.items() if not is_used}
        for event in self._driver.history:
            if isinstance(event, e.CallbackCreated) and event.name == name and event.id in unused:
                await self._driver.settle(await self.client.answer_callback(self.session, event.id, data))
                return await self._turn()
        self._holds(f"call_back({name})", False, f"no such callback is open; {self._standing()}")
        raise Stop

    @_needs_await
    async def move_clock(self, seconds: float | timedelta | None = None) -> Turn:
        """Bring the deadline of each open wait nearer. A wait that begins afterwards has its whole length.

        With no `seconds`, go to the next deadline. If there is none, the eval fails here.
        """
        await self._driver.open()
        if seconds is None and (seconds := self._driver.until_next_deadline_s) is None:
            self._holds("move_clock", False, f"no wait has a deadline; {self._standing()}")
            raise Stop
        seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        await self._driver.settle(await self.client.move_clock(self.session, seconds))
        return await self._turn()

    @_needs_await
    async def cancel(self) -> Turn:
        """Stop a run that is waiting."""
        await self._driver.open()
        await self._driver.stop()
        return await self._turn()

    @_needs_await
    async def rewind(self, to: Turn | None = None) -> Turn:
        """Take back all that followed a turn. With none, it only ends what was approved `always`."""
        await self._driver.open()
        log = to.log if to else await self._driver.whole_log()
        await self._driver.settle((await self.client.rewind(self.session, len(log.history))).seq)
        return await self._turn()

    @_needs_await
    async def catch_up(self) -> Turn:
        """Read what a task or a call to `client` has set off, until the agent has finished or waits."""
        await self._driver.open()
        await self._driver.catch_up()
        return await self._turn()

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
            self._attempt.model = RECORDED_MODEL

    # Looking at the session

    @property
    def context(self) -> str:
        """The conversation as the model would read it now, after any compaction."""
        return "\n".join(transcript(self._driver.state.view.messages))

    @_needs_await
    async def run_command(self, command: str, *, timeout_s: float = 120.0) -> CommandResult:
        """Run a shell command in the idle session's workspace, in its agent's sandbox."""
        await self._driver.open()
        result = await self._driver.run_command(command, timeout_s)
        if result.timed_out and self._driver.elapsed_s >= self._driver.trial.timeout_s:
            self._attempt.test_output = result.output
            raise EvalError(f"{self._driver.timeout_message}: {how_it_ended(command, result)}")
        return result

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

    @lasting
    def not_in_diff(self, unwanted: Text) -> Assertion:
        """It is in no changed file's path or final text, in a subagent's workspace either."""
        diffs = [workspace_diff(log) for log in self.log.family()]
        files = [file for it in diffs for file in (dict.fromkeys(it.deleted, "") | it.changed).items()]
        found = [path for path, text in files if contains(path, unwanted) or contains(text, unwanted)]
        unread = [path for path, text in files if text == NOT_RECORDED]
        detail = f"found in {shown(found)}" if found else f"too large to search: {shown(unread)}"
        return self._holds(f"not_in_diff({label(unwanted)})", not (found or unread), detail)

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
        expected = "" if where is None else f" with {label(where, 1000)}"
        self._holds(f"{verb}({tool or ''})", False, f"no such request{expected} waits; {self._standing()}")
        raise Stop

    async def _answered(self, request: PendingRequest, seq: int) -> Turn:
        await self._driver.settle_after_answer(request, seq)
        return await self._turn()

    async def _turn(self) -> Turn:
        seen, self.log, self.pending = self.log, await self._driver.with_children(), self._driver.pending
        turn = Turn(self._attempt, self.log.since(seen), self.pending)
        self._lasting.clear()
        self._made_before_last_turn = len(self._attempt.assertions)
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
