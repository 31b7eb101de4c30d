"""One pass of a resumable tool: each step and wait either finds its record in the log, or makes it.

Records go by name and never by position, so a pass may reach them in another order than the last did.
"""

import asyncio
import dataclasses
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from perdure.kernel import events as e
from perdure.kernel.core import limits
from perdure.kernel.core.notices import UNSTORABLE
from perdure.kernel.core.signals import problem_with_name
from perdure.kernel.core.state import Call
from perdure.kernel.interfaces.callback_masks import CallbackMasks
from perdure.kernel.interfaces.calling import in_thread, is_async
from perdure.kernel.interfaces.contexts import Context
from perdure.kernel.interfaces.handle import Handle
from perdure.kernel.interfaces.stuck_threads import Work
from perdure.kernel.types.errors import Park, StepError, ToolError, describe
from perdure.kernel.types.text import clean_text, dump_json, shorten

_ERROR_CHARS_MAX = 10_000

_running: ContextVar[tuple["ToolPass", str] | None] = ContextVar("running_step", default=None)


class ToolPass:
    def __init__(self, effect: Handle, call_id: str, key: str, version: str, may_park: bool) -> None:
        self._effect, self._call_id, self._key, self._version = effect, call_id, key, version
        self._may_park = may_park
        self.doubted = ""  # A step at which the pass has unwound, since it may have run before.
        self._names: set[str] = set()
        self._masks = CallbackMasks()
        self._steps_running = 0
        self._no_step_runs = asyncio.Event()

    @property
    def running_step(self) -> str:
        """The step of this pass that the caller is inside, if any."""
        running = _running.get()
        return running[1] if running and running[0] is self else ""

    async def step(self, name: str, function: Callable[[], Any], arguments: object, retry_safe: bool) -> Any:
        call = self._enter("step", name)
        step, digest = call.steps.get(name), self._digest(name, arguments)
        if step and step.start and step.start.digest != digest:
            raise ToolError(
                f"Step {name!r} has other arguments than when it first ran. "
                "Whatever varies between passes, such as the time or a new id, must itself come from a step."
            )
        if step is None or step.end is None:
            may_have_run = bool(call.versions - {self._version}) or bool(step and step.start)
            if may_have_run and not retry_safe and not (step and step.allowed_for == self._version):
                await self.until_no_step_runs()
                self._call()
                self.doubted, self._effect.parked = name, True
                raise Park
            await self._run(e.StepStarted(self._call_id, name, retry_safe, digest, self._version), function)
        return self._outcome(name)

    async def wait(self, start: e.WaitStarted) -> tuple[e.WaitOutcome, Any]:
        """Park until the wait has ended. Then return how, with the data of the signal that it took."""
        self._enter(start.kind, start.name)
        id = self._id_of("wait", start.name)
        await self.until_no_step_runs()
        call = self._call()
        if (wait := call.results.get(id)) and isinstance(wait.result, e.WaitEnded):
            earlier = getattr(wait.payload, "kind", ""), getattr(wait.payload, "topic", "")
            if earlier != (start.kind, start.topic):
                raise ToolError(f"The wait {start.name!r} was for something else on an earlier pass.")
            return wait.result.outcome, json.loads(call.received.get(id, "null"))
        self._effect.park(replace(start, id=id, fingerprint=self._version))

    async def callback(self, name: str) -> tuple[str, str]:
        """A callback's id and URL, which works from the moment that it is returned."""
        call, id = self._enter("callback", name, scope="callback "), self._id_of("callback", name)
        url = await self._effect.callback_url(id)
        self._masks.add(id, url)
        if id not in call.callbacks:
            self._effect.record(e.CallbackCreated(id, self._call_id, name))
            await self._effect.commit()
        return id, url

    async def until_no_step_runs(self) -> None:
        """Come before a park, which would otherwise leave a step that runs beside it in doubt."""
        if self.running_step:
            raise ToolError(f"Step {self.running_step!r} waits, which a step cannot do. Wait between steps.")
        while self._steps_running:
            await self._no_step_runs.wait()

    def _enter(self, what: str, name: str, scope: str = "") -> Call:
        call = self._call()
        if not self._may_park:
            raise ToolError(
                f"{call.call.name} has a {what}, so it must be able to run again from its top. "
                "Declare it with define_tool(resumable=True), and put each of its effects in a step."
            )
        if self.running_step:
            raise ToolError(
                f"Step {self.running_step!r} has a {what} inside it. Move {name!r} out of the step."
            )
        if problem := problem_with_name("name", name):
            raise ToolError(f"A {what} has a bad name: {problem}.")
        if scope + name in self._names:
            raise ToolError(
                f"The name {name!r} is used twice in one call. In a loop, put the item in the name."
            )
        if len(self._names) >= limits.STEPS_MAX:
            raise ToolError(f"A call may have {limits.STEPS_MAX} steps and waits, and {name!r} is one more.")
        self._names.add(scope + name)
        return call

    def _call(self) -> Call:
        if self._effect.parked:  # Another branch of the tool has begun to wait, and this one unwinds with it.
            raise Park
        if self._effect.closed:
            raise ToolError("The call has ended, so it can take no more steps.")
        return self._effect.state.calls[self._call_id]

    async def _run(self, start: e.StepStarted, function: Callable[[], Any]) -> None:
        self._steps_running += 1
        self._no_step_runs.clear()
        inside = _running.set((self, start.name))
        try:
            await self._effect.begin_step(start)
            try:
                end = self._ended(start.name, await self._result_of(start.name, function))
            except Exception as error:
                words = shorten(self._masks.hide(describe(error)), _ERROR_CHARS_MAX)
                end = e.StepEnded(self._call_id, start.name, error=words, error_kind=type(error).__name__)
            if self._effect.closed:
                self._effect.report_late(f"step {start.name}: {end.error or end.result}")
            self._effect.record(end)
        finally:
            _running.reset(inside)
            self._steps_running -= 1
            if not self._steps_running:
                self._no_step_runs.set()

    async def _result_of(self, name: str, function: Callable[[], Any]) -> object:
        def report_late(value: object, error: BaseException | None) -> None:
            """Whoever settles the step needs this, as it may be the only record of a charge."""
            said = describe(error) if error else (end := self._ended(name, value)).error or end.result
            self._effect.report_late(f"step {name}: {self._masks.hide(said)}")

        if is_async(function):
            return await function()
        work = Work(self._effect.tenant, f"a step of {self._call().call.name}")
        try:
            result = await in_thread(function, work, report_late)
        except asyncio.CancelledError:
            self._effect.leave_work_running()
            raise
        return await result if inspect.isawaitable(result) else result

    def _ended(self, name: str, value: object) -> e.StepEnded:
        from pydantic_core import to_jsonable_python  # Here, so that a client starts sooner.

        try:
            plain = (
                clean_text(value)
                if isinstance(value, str)
                else to_jsonable_python(value, inf_nan_mode="strings")
            )
            result = self._masks.hide(dump_json(plain))
            call = self._effect.state.calls.get(self._call_id)
            room = min(limits.STEP_CHARS_MAX, limits.RESULT_CHARS_MAX - (call.step_chars if call else 0))
            if len(result) > room:
                raise ValueError(f"it has {len(result)} characters, and there is room for {room}")
            json.loads(result)  # Some things can be written and not read, such as a huge whole number.
        except Exception as error:
            words = clean_text(shorten(f"it ran, but its result cannot be stored: {error}", _ERROR_CHARS_MAX))
            return e.StepEnded(self._call_id, name, error=words, error_kind=UNSTORABLE)
        return e.StepEnded(self._call_id, name, result)

    def _outcome(self, name: str) -> Any:
        """What the log holds, on the first pass too, so that no pass gets anything that another would not."""
        end = self._call().steps[name].end
        if end is None or end.error_kind:
            raise StepError(name, end.error if end else "it has no result", end.error_kind if end else "")
        return json.loads(self._masks.restore(end.result))

    def _digest(self, name: str, arguments: object) -> str:
        try:
            text = json.dumps(arguments, sort_keys=True, default=_comparable)
        except (TypeError, ValueError) as error:
            raise ToolError(
                f"The arguments of step {name!r} cannot be compared between passes: {error}"
            ) from None
        return hashlib.sha256(self._masks.hide(text).encode()).hexdigest()[:16]

    def _id_of(self, what: str, name: str) -> str:
        return derived_key(self._key, f"{what} {name}")


def derived_key(key: str, name: str) -> str:
    return hashlib.sha256(f"{key}\0{name}".encode()).hexdigest()[:32]


def _comparable(value: object) -> object:
    """What JSON cannot hold, in a form that every process agrees on. A connection counts by its class."""
    from pydantic_core import to_jsonable_python

    if isinstance(value, set | frozenset):
        return sorted(json.dumps(item, sort_keys=True, default=_comparable) for item in value)
    if isinstance(value, Context | Iterator):  # To read an iterator would use it up.
        return type(value).__qualname__
    if dataclasses.is_dataclass(value) or hasattr(value, "model_dump"):  # Their fields may be sets.
        names = (
            [it.name for it in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else vars(value)
        )
        return {name: getattr(value, name) for name in names}
    return to_jsonable_python(value, bytes_mode="hex", fallback=lambda it: type(it).__qualname__)
