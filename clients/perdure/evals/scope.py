"""Assertions about a stretch of a session: all of it so far, or one turn."""

import functools
import inspect
import json
import re
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, TypeAlias, TypeVar, get_args

from perdure.client import PendingRequest, transcript
from perdure.evals.calls import Wanted, listed
from perdure.evals.logs import SessionLog
from perdure.evals.matchers import (
    Matcher,
    Text,
    contains,
    equals,
    label,
    matches,
    nearest_text,
    settled,
    shown,
)
from perdure.evals.results import Assertion, Attempt
from perdure.evals.stream import Json, actions, normalise
from perdure.kernel import Configured, Usage, WaitStarted
from perdure.kernel.internal import describe

Status: TypeAlias = Literal["completed", "failed", "rejected", "pending"]
EventType: TypeAlias = Literal[
    "message",
    "action.called",
    "action.result",
    "subagent.called",
    "subagent.completed",
    "input.requested",
    "thinking",
    "error",
    "compaction",
]

_FENCE = re.compile(r"\A```\w*\n(.*)\n```\Z", re.DOTALL)
_P = ParamSpec("_P")
_S = TypeVar("_S", bound="Scope")


def lasting(method: Callable[Concatenate[_S, _P], Assertion]) -> Callable[Concatenate[_S, _P], Assertion]:
    """Marks an assertion that later events can break, so that it can be judged again when the eval ends."""

    @functools.wraps(method)
    def noted(scope: _S, /, *args: _P.args, **kwargs: _P.kwargs) -> Assertion:
        assertion = method(scope, *args, **kwargs)
        scope._lasting.append((assertion, functools.partial(method, scope, *args, **kwargs)))
        return assertion

    return noted


class Scope:
    """Each assertion is judged at once and is a gate. A miss is noted, and the eval goes on."""

    def __init__(self, attempt: Attempt, log: SessionLog, pending: Sequence[PendingRequest] = ()) -> None:
        self._attempt = attempt
        self._lasting: list[tuple[Assertion, Callable[[], Assertion]]] = []
        self.log = log
        """The stored events."""
        self.pending = pending
        """The approvals and questions that wait for an answer, those of subagents too."""

    @property
    def events(self) -> list[Json]:
        """The normalised stream, as in `events.jsonl` but with no secret masked."""
        return normalise(self.log)

    @property
    def tool_calls(self) -> list[Json]:
        """Each call's `name`, `input`, `status` and, once it has ended, `output`. Subagents' calls count.

        `input` is what ran. If the model asked for something else, that is the call's `originalInput`.
        """
        return actions(self.events)

    @property
    def message(self) -> str:
        """The last thing that the agent said."""
        return next(reversed(self._said()), "")

    @property
    def data(self) -> Any:
        """`message` parsed as JSON, or `None` if it is not JSON."""
        try:
            return json.loads(_FENCE.sub(r"\1", self.message.strip()))
        except (ValueError, RecursionError):
            return None

    @property
    def usage(self) -> Usage:
        return self.log.usage

    @property
    def waits(self) -> list[WaitStarted]:
        """The sleeps, and the waits for a signal or a callback, that are open."""
        entries = transcript.Transcript(self.log.history)
        return [it.event for it in entries if isinstance(it, transcript.Wait) and it.is_open]

    def check(self, value: Any, matcher: Matcher) -> Assertion:
        """Assert something about any value."""
        if not isinstance(matcher, Matcher):
            raise TypeError(f"check takes a matcher, such as includes(...), not {matcher!r}")
        return self._note(matcher.assess(value))

    def succeeded(self) -> Assertion:
        """The last run reached its answer."""
        return self._holds("succeeded", self.log.done and self.log.done.reason == "stop", self._standing())

    def parked(self) -> Assertion:
        """The session waits for a person."""
        return self._holds("parked", self.pending, self._standing())

    def waiting_for(self, name: str) -> Assertion:
        """A call is parked at the sleep, the signal's topic or the callback of this name."""
        holds = any(name in (wait.name, wait.topic) for wait in self.waits)
        return self._holds(f"waiting_for({name})", holds, self._standing())

    def message_includes(self, wanted: Text) -> Assertion:
        """Anything that the agent said contains `wanted`."""
        said = "\n".join(self._said())
        detail = f"got {shown(said)}{nearest_text(said, wanted)}"
        return self._holds(f"message_includes({label(wanted)})", contains(said, wanted), detail)

    @lasting
    def called_tool(
        self,
        name: str,
        *,
        input: Mapping[str, Any] | None = None,
        status: Status | None = None,
        count: int | None = None,
        original_input: Mapping[str, Any] | None = None,
    ) -> Assertion:
        """A call has this name or class, at least this `input`, and this `status`. `count` is exact.

        `input` is what ran, after any edit. `original_input` is what the model asked for.
        """
        wanted, calls = self._wanted(name, input, original_input, status), self.tool_calls
        if count == 0:
            wanted.require_possible(calls)
        found = len(wanted.among(calls, in_doubt=count == 0))
        holds = found if count is None else found == count
        return self._holds(f"called_tool({name})", holds, "" if holds else wanted.explain(calls, count))

    @lasting
    def not_called_tool(
        self,
        name: str,
        *,
        input: Mapping[str, Any] | None = None,
        status: Status | None = None,
        original_input: Mapping[str, Any] | None = None,
    ) -> Assertion:
        """No call is as `called_tool` describes."""
        wanted, calls = self._wanted(name, input, original_input, status), self.tool_calls
        wanted.require_possible(calls)
        found = wanted.among(calls, in_doubt=True)
        return self._holds(
            f"not_called_tool({name})", not found, f"expected no call of {wanted}.\n{listed(found)}"
        )

    @lasting
    def used_no_tools(self) -> Assertion:
        return self._holds("used_no_tools", not (calls := self.tool_calls), listed(calls))

    @lasting
    def max_tool_calls(self, most: int) -> Assertion:
        calls = self.tool_calls
        return self._holds(
            f"max_tool_calls({most})", len(calls) <= most, f"found {len(calls)}.\n{listed(calls)}"
        )

    def tool_order(self, *names: str) -> Assertion:
        """These tools were called in this order, perhaps with others between."""
        rest = iter(calls := self.tool_calls)
        absent = [name for name in names if not any(name in (call["name"], call["tool"]) for call in rest)]
        detail = (
            f"the order holds up to {absent[0]}, which did not follow.\n{listed(calls)}" if absent else ""
        )
        return self._holds(f"tool_order({', '.join(names)})", not absent, detail)

    @lasting
    def event(self, type: EventType, *, count: int | None = None) -> Assertion:
        found = self._types(type).count(type)
        detail = f"expected {'at least 1' if count is None else count}, and found {found}"
        return self._holds(f"event({type})", found if count is None else found == count, detail)

    @lasting
    def not_event(self, type: EventType) -> Assertion:
        found = self._types(type).count(type)
        return self._holds(f"not_event({type})", not found, f"found {found}")

    def event_order(self, *types: EventType) -> Assertion:
        """Events of these types came in this order, perhaps with others between."""
        rest = iter(found := self._types(*types))
        holds = all(type in rest for type in types)
        return self._holds(f"event_order({', '.join(types)})", holds, f"got {shown(found)}")

    def events_satisfy(self, predicate: Callable[[list[Json]], object], name: str = "") -> Assertion:
        name = f"events_satisfy({name or getattr(predicate, '__name__', '')})"
        try:
            return self._holds(name, settled(predicate(self.events)), "it does not hold")
        except Exception as error:
            return self._holds(name, False, describe(error))

    @lasting
    def no_failed_actions(self) -> Assertion:
        """No tool or subagent failed. A denied call did not fail."""
        calls = [*self.tool_calls, *actions(self.events, "subagent")]
        failed = [call for call in calls if call["status"] == "failed"]
        return self._holds("no_failed_actions", not failed, listed(failed))

    @lasting
    def no_failed_shell_commands(self) -> Assertion:
        failed = Wanted("shell", status="failed").among(self.tool_calls)
        return self._holds("no_failed_shell_commands", not failed, listed(failed))

    def called_subagent(self, name: str, *, status: Status | None = None) -> Assertion:
        wanted, calls = self._wanted(name, None, None, status), actions(self.events, "subagent")
        return self._holds(f"called_subagent({name})", wanted.among(calls), wanted.explain(calls))

    def loaded_skill(self, name: str) -> Assertion:
        wanted, calls = Wanted("load_skill", {"name": name}, status="completed"), self.tool_calls
        return self._holds(f"loaded_skill({name})", wanted.among(calls), wanted.explain(calls))

    def output_equals(self, expected: object) -> Assertion:
        """`data` equals `expected`."""
        return self._output("output_equals", equals(expected), f"expected {shown(expected)}, but ")

    def output_matches(self, schema: Mapping[str, Any] | Any) -> Assertion:
        """`data` fits a JSON Schema or a type."""
        return self._output("output_matches", matches(schema))

    @lasting
    def max_tokens(self, most: int) -> Assertion:
        """If the count is incomplete and within the limit, it is a soft miss."""
        used = self.usage.total_tokens
        return self._within(f"max_tokens({most})", used <= most, f"used {used}", unpriced=())

    @lasting
    def max_cost(self, usd: float) -> Assertion:
        """If the cost is not wholly known and within the limit, it is a soft miss."""
        cost = self.usage.cost_usd or 0.0
        return self._within(f"max_cost({usd})", cost <= usd, f"cost ${cost:.6g}", self.log.unpriced_models)

    def _within(self, name: str, holds: bool, spent: str, unpriced: Sequence[str]) -> Assertion:
        doubts = [f"{model} has no known price" for model in unpriced]
        doubts += ["a model call reported no usage"] * self.log.is_usage_incomplete
        if holds and doubts:
            return self._note(Assertion(name, 0.0, f"it cannot be told: {'; '.join(doubts)}", "soft", 1.0))
        return self._holds(name, holds, spent)

    def _output(self, name: str, matcher: Matcher, expected: str = "") -> Assertion:
        assertion = matcher.assess(self.data)
        detail = f"the answer is not JSON: {shown(self.message)}" if self.data is None else assertion.detail
        is_json = self.data is not None or self.message.strip() == "null"
        return self._holds(name, assertion.passed and is_json, expected + detail)

    def _said(self) -> list[str]:
        return [it["text"] for it in self.events if it.get("role") == "assistant" and "standing" not in it]

    def _wanted(
        self,
        name: str,
        input: Mapping[str, Any] | None,
        original: Mapping[str, Any] | None,
        status: Status | None,
    ) -> Wanted:
        _known([status] if status else [], Status, "status")
        configured = [it for log in self.log.family() for it in log.history if isinstance(it, Configured)]
        offered = [tool for it in configured for tool in it.tools]  # A middleware may add some.
        return Wanted(name, input, original, status, [*offered, *self._attempt.tools])

    def _types(self, *asked_for: str) -> list[str]:
        _known(asked_for, EventType, "event type")
        return [event["type"] for event in self.events]

    def _standing(self) -> str:
        awaited = [f"a person: {', '.join(map(_request, self.pending))}"] if self.pending else []
        if awaited := [*(f"the {wait.kind} {wait.name!r}" for wait in self.waits), *awaited]:
            return f"it waits for {' and for '.join(awaited)}"
        if done := self.log.done:
            return f"the run ended with {done.reason}" + (f": {done.error}" if done.error else "")
        return "no run has ended"

    def _holds(self, name: str, holds: object, otherwise: str) -> Assertion:
        return self._note(Assertion(name, 1.0) if holds else Assertion(name, 0.0, otherwise))

    def _note(self, assertion: Assertion) -> Assertion:
        """Keep an assertion, with the line of the eval that made it."""
        assertion.line = self._line()
        self._attempt.assertions.append(assertion)
        return assertion

    def _line(self) -> int:
        """The line of the eval's file that is running."""
        lines = (
            line
            for frame, line in traceback.walk_stack(inspect.currentframe())
            if frame.f_code.co_filename == self._attempt.file
        )
        return next(lines, 0)


class Turn(Scope):
    """What followed one message or answer, until the session was idle or could only wait."""


def _request(request: PendingRequest) -> str:
    return f"{request.tool} {shown(request.input)}" if request.tool else request.kind


def _known(given: Iterable[str], literal: Any, what: str) -> None:
    """A misspelt name would let a negative assertion pass for ever."""
    for name in given:
        if name not in get_args(literal):
            raise ValueError(f"there is no {what} {name!r}. Use one of: {', '.join(get_args(literal))}")
