"""The part of a tool's context that lets it work over days: steps, sleeps, signals and callbacks."""

import contextlib
import functools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from perdure.kernel.core.limits import WAIT_S_MAX
from perdure.kernel.core.signals import problem_with_name
from perdure.kernel.events import WaitKind, WaitStarted
from perdure.kernel.interfaces.contexts import Context
from perdure.kernel.interfaces.steps import ToolPass
from perdure.kernel.types.errors import ToolError, WaitTimeoutError

Seconds = float | timedelta
Moment = datetime | str | float  # A datetime comes back from a step as text.


@dataclass(slots=True)
class ResumableContext(Context):
    """For a tool that is `resumable` or retry-safe, and so can run again from its top after each wait.

    Each step and wait has a name that is unique in its call. Each method has a `_blocking` form, for a tool
    that is a plain function.
    """

    @property
    @abstractmethod
    def call_id(self) -> str: ...

    @property
    @abstractmethod
    def _pass(self) -> ToolPass: ...

    async def step(
        self, name: str, function: Callable[..., Any], /, *args: Any, retry_safe: bool = False, **kwargs: Any
    ) -> Any:
        """Call `function` at most once, and return its result as it comes back from JSON.

        Later passes get the stored result. If it raised, every pass gets a `StepError`. One that is
        interrupted makes the call's outcome unknown, unless it is `retry_safe`. Inside it, `idempotency_key`
        is the step's own. A plain `def` runs in a thread.
        """
        if not callable(function):
            raise TypeError(f"step {name!r} takes a function, not {function!r}: leave out the parentheses")
        if not isinstance(retry_safe, bool):  # Or "false" would count as true.
            raise TypeError(f"step {name!r}: retry_safe must be True or False, not {retry_safe!r}")
        return await self._pass.step(
            name, functools.partial(function, *args, **kwargs), [args, kwargs], retry_safe
        )

    async def sleep(self, name: str, seconds: Seconds, *, ends_on_steer: bool = False) -> bool:
        """Park for so long, counted from the first pass. Return false if a steer has ended it early."""
        return await self._sleep(name, self._deadline(name, seconds), ends_on_steer)

    async def sleep_until(self, name: str, when: Moment, *, ends_on_steer: bool = False) -> bool:
        """`sleep`, until a Unix time, or a datetime with a time zone, which may be in ISO 8601."""
        deadline = _unix_time(name, when) - self.state.clock_offset_s
        self._deadline(name, deadline - self.effect.now())  # Only to refuse one that is too far off.
        return await self._sleep(name, deadline, ends_on_steer)

    async def wait_for(
        self, topic: str, *, timeout_s: Seconds | None = None, name: str = "", ends_on_steer: bool = False
    ) -> Any:
        """Take the oldest signal on `topic`, parking until there is one, and return its data.

        Raise `WaitTimeoutError` if none comes in time. To wait on one topic twice, give each wait a `name`.
        """
        if problem := problem_with_name("topic", topic):
            raise ToolError(f"Nothing could signal this wait: {problem}.")
        return await self._receive("signal", name or topic, topic, timeout_s, ends_on_steer)

    async def callback(self, name: str) -> "Callback":
        """Make a URL that a third party can POST to, once, for as long as this call lasts."""
        return Callback(name, *await self._pass.callback(name), self)

    def step_blocking(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.effect.thread.block_on("step", self.step(name, function, *args, **kwargs))

    def sleep_blocking(self, name: str, seconds: Seconds, **options: bool) -> bool:
        return self.effect.thread.block_on("sleep", self.sleep(name, seconds, **options))

    def sleep_until_blocking(self, name: str, when: Moment, **options: bool) -> bool:
        return self.effect.thread.block_on("sleep_until", self.sleep_until(name, when, **options))

    def wait_for_blocking(self, topic: str, **options: Any) -> Any:
        return self.effect.thread.block_on("wait_for", self.wait_for(topic, **options))

    def callback_blocking(self, name: str) -> "Callback":
        return self.effect.thread.block_on("callback", self.callback(name))

    async def _sleep(self, name: str, deadline: float, ends_on_steer: bool) -> bool:
        outcome, _ = await self._pass.wait(
            WaitStarted("", self.call_id, "sleep", name, "", deadline, ends_on_steer)
        )
        return outcome == "expired"

    async def _receive(
        self, kind: WaitKind, name: str, topic: str, timeout_s: Seconds | None, ends_on_steer: bool = False
    ) -> Any:
        deadline = None if timeout_s is None else self._deadline(name, timeout_s)
        outcome, data = await self._pass.wait(
            WaitStarted("", self.call_id, kind, name, topic, deadline, ends_on_steer)
        )
        if outcome != "signalled":
            when = "in time" if outcome == "expired" else "before a new message ended the wait"
            raise WaitTimeoutError(f"No {kind} came for {name!r} {when}.")
        return data

    def _deadline(self, name: str, length: object) -> float:
        seconds = length.total_seconds() if isinstance(length, timedelta) else length
        if not (isinstance(seconds, int | float) and float("-inf") < seconds <= WAIT_S_MAX):
            raise ToolError(
                f"The wait {name!r} must be a number of seconds, up to ten years, not {length!r}."
            )
        return self.effect.now() + max(seconds, 0)


def _unix_time(name: str, when: Moment) -> float:
    if isinstance(when, int | float):
        return when
    with contextlib.suppress(TypeError, ValueError):
        moment = when if isinstance(when, datetime) else datetime.fromisoformat(when)
        if moment.utcoffset() is not None:
            return moment.timestamp()
    raise ToolError(f"The sleep {name!r} needs a time with a time zone, not {when!s:.100}.")


@dataclass(frozen=True)
class Callback:
    """Where a third party can call a tool back. Whoever has `url` can, so treat it as a credential."""

    name: str
    id: str
    url: str = field(repr=False)
    _ctx: ResumableContext = field(repr=False)

    async def wait(self, *, timeout_s: Seconds | None = None, name: str = "") -> Any:
        """Park until the URL has been called, and return the data. Raise `WaitTimeoutError` if it is not.

        To wait again after a timeout, give that wait another `name`.
        """
        return await self._ctx._receive("callback", name or self.name, self.id, timeout_s)

    def wait_blocking(self, **options: Any) -> Any:
        return self._ctx.effect.thread.block_on("wait", self.wait(**options))
