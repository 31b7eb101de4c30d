"""Assertions about a stretch of a session: all of it so far, or one turn."""

import inspect
import json
import re
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, get_args

from perdure.client import PendingRequest
from perdure.evals.logs import SessionLog
from perdure.evals.matchers import (
    Matcher,
    Text,
    contains,
    equals,
    fits_partly,
    label,
    matches,
    settled,
    shown,
)
from perdure.evals.results import Assertion, Attempt
from perdure.evals.stream import TOOL_CLASSES, Json, actions, normalise
from perdure.kernel import Configured, Usage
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


class Scope:
    """Each assertion is judged at once and is a gate. A miss is noted, and the eval goes on."""

    def __init__(self, attempt: Attempt, log: SessionLog, pending: Sequence[PendingRequest] = ()) -> None:
        self._attempt = attempt
        self.log = log
        """The stored events."""
        self.pending = pending
        """The approvals and questions that wait for an answer, those of subagents too."""

    @property
    def events(self) -> list[Json]:
        """The normalised stream, as in `events.jsonl` but with no secret masked."""
        return normalise(self.log.events)

    @property
    def tool_calls(self) -> list[Json]:
        """Each call's `name`, `input`, `status` and, once it has ended, `output`."""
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

    def message_includes(self, wanted: Text) -> Assertion:
        """Anything that the agent said contains `wanted`."""
        said = "\n".join(self._said())
        return self._holds(f"message_includes({label(wanted)})", contains(said, wanted), f"got {shown(said)}")

    def called_tool(
        self,
        name: str,
        *,
        input: Mapping[str, Any] | None = None,
        status: Status | None = None,
        count: int | None = None,
    ) -> Assertion:
        """A call has this name or class, at least this `input`, and this `status`. `count` is exact."""
        if count == 0:
            self._require_possible(name, input)
        found = len(self._calls(name, input, status))
        holds = found if count is None else found == count
        return self._holds(f"called_tool({name})", holds, f"{found} matched. {_listed(self.tool_calls)}")

    def not_called_tool(
        self, name: str, *, input: Mapping[str, Any] | None = None, status: Status | None = None
    ) -> Assertion:
        self._require_possible(name, input)
        found = self._calls(name, input, status)
        return self._holds(f"not_called_tool({name})", not found, _listed(found))

    def used_no_tools(self) -> Assertion:
        return self._holds("used_no_tools", not self.tool_calls, _listed(self.tool_calls))

    def max_tool_calls(self, most: int) -> Assertion:
        return self._holds(f"max_tool_calls({most})", len(self.tool_calls) <= most, _listed(self.tool_calls))

    def tool_order(self, *names: str) -> Assertion:
        """These tools were called in this order, perhaps with others between."""
        calls = iter(self.tool_calls)
        holds = all(any(name in (call["name"], call["tool"]) for call in calls) for name in names)
        return self._holds(f"tool_order({', '.join(names)})", holds, _listed(self.tool_calls))

    def event(self, type: EventType, *, count: int | None = None) -> Assertion:
        found = self._types(type).count(type)
        return self._holds(f"event({type})", found if count is None else found == count, f"found {found}")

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

    def no_failed_actions(self) -> Assertion:
        """No tool or subagent failed. A denied call did not fail."""
        calls = [*self.tool_calls, *actions(self.events, "subagent")]
        failed = [call for call in calls if call["status"] == "failed"]
        return self._holds("no_failed_actions", not failed, _listed(failed))

    def no_failed_shell_commands(self) -> Assertion:
        failed = self._calls("shell", None, "failed")
        return self._holds("no_failed_shell_commands", not failed, _listed(failed))

    def called_subagent(self, name: str, *, status: Status | None = None) -> Assertion:
        calls = actions(self.events, "subagent")
        holds = any(call["name"] == name and status in (None, call["status"]) for call in calls)
        return self._holds(f"called_subagent({name})", holds, _listed(calls))

    def loaded_skill(self, name: str) -> Assertion:
        holds = self._calls("load_skill", {"name": name}, None)
        return self._holds(f"loaded_skill({name})", holds, _listed(self.tool_calls))

    def output_equals(self, expected: object) -> Assertion:
        """`data` equals `expected`."""
        return self._output("output_equals", equals(expected))

    def output_matches(self, schema: Mapping[str, Any] | Any) -> Assertion:
        """`data` fits a JSON Schema or a type."""
        return self._output("output_matches", matches(schema))

    def max_tokens(self, most: int) -> Assertion:
        used = self.usage.total_tokens
        return self._holds(f"max_tokens({most})", used <= most, f"used {used}")

    def max_cost(self, usd: float) -> Assertion:
        """A model with no known price costs nothing."""
        cost = self.usage.cost_usd or 0.0
        return self._holds(f"max_cost({usd})", cost <= usd, f"cost ${cost:.4f}")

    def _output(self, name: str, matcher: Matcher) -> Assertion:
        assertion = matcher.assess(self.data)
        detail = f"the answer is not JSON: {shown(self.message)}" if self.data is None else assertion.detail
        return self._holds(name, assertion.passed, detail)

    def _said(self) -> list[str]:
        return [it["text"] for it in self.events if it.get("role") == "assistant"]

    def _calls(self, name: str, input: Mapping[str, Any] | None, status: Status | None) -> list[Json]:
        _known([status] if status else [], Status, "status")
        return [
            call
            for call in self.tool_calls
            if name in (call["name"], call["tool"])
            and status in (None, call["status"])
            and (input is None or fits_partly(call["input"], input))
        ]

    def _require_possible(self, name: str, input: Mapping[str, Any] | None) -> None:
        """A misspelt tool or argument is never called, whatever the agent does."""
        offered = [tool for it in self.log.history if isinstance(it, Configured) for tool in it.tools]
        tools = [*self._attempt.tools, *offered]  # A middleware may add some.
        names = dict.fromkeys([*(tool.name for tool in tools), *(call["name"] for call in self.tool_calls)])
        if name not in (*names, *TOOL_CLASSES, *TOOL_CLASSES.values()):
            raise ValueError(f"no agent has a tool {name!r}. The tools are: {', '.join(names) or 'none'}")
        schemas = [it.schema for it in tools if name in (it.name, TOOL_CLASSES.get(it.name))]
        if schemas and not any(schema.get("additionalProperties") for schema in schemas):
            known = dict.fromkeys(key for schema in schemas for key in schema.get("properties", ()))
            if unknown := [key for key in input or () if key not in known]:
                raise ValueError(
                    f"{name} has no argument {unknown[0]!r}. It has: {', '.join(known) or 'none'}"
                )

    def _types(self, *asked_for: str) -> list[str]:
        _known(asked_for, EventType, "event type")
        return [event["type"] for event in self.events]

    def _standing(self) -> str:
        if self.pending:
            return f"it waits for a person: {', '.join(it.tool or it.kind for it in self.pending)}"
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
    """What followed one message or answer, until the session was idle or waited for a person."""


def _listed(calls: Sequence[Json]) -> str:
    lines = [f"{call['name']} {shown(call.get('input', {}))} ({call['status']})" for call in calls[:20]]
    return "\n".join(["The calls:", *lines, *["…"] * (len(calls) > len(lines))]) if calls else "No calls."


def _known(given: Iterable[str], literal: Any, what: str) -> None:
    """A misspelt name would let a negative assertion pass for ever."""
    for name in given:
        if name not in get_args(literal):
            raise ValueError(f"there is no {what} {name!r}. Use one of: {', '.join(get_args(literal))}")
