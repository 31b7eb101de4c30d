"""Which tool calls an assertion means, and what to say when none is it."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perdure.evals.matchers import fits_partly, label, shown
from perdure.evals.stream import TOOL_CLASSES, Json
from perdure.kernel import ToolSpec
from perdure.kernel.internal import with_defaults

_LISTED_MAX = 20


@dataclass(frozen=True, slots=True)
class Wanted:
    """A call of the tool or class `name`. `tools` give the defaults of arguments that a call leaves out."""

    name: str
    input: Mapping[str, Any] | None = None
    original_input: Mapping[str, Any] | None = None
    status: str | None = None
    tools: Sequence[ToolSpec] = ()

    def among(self, calls: Sequence[Json], *, in_doubt: bool = False) -> list[Json]:
        return [call for call in calls if not self._differences(call, in_doubt)]

    def explain(self, calls: Sequence[Json], count: int | None = None) -> str:
        """What was expected, what came nearest, and all that there was."""
        found = len(self.among(calls, in_doubt=count == 0))
        lines = [
            f"expected {'a call' if count is None else f'exactly {count}'} of {self}, and found {found}."
        ]
        if found < (1 if count is None else count) and (others := [*filter(self._differences, calls)]):
            nearest = min(others, key=self._distance)
            lines.append(
                f"Nearest: {_line(nearest)}. It differs in: {', '.join(self._differences(nearest))}."
            )
        return "\n".join([*lines, listed(calls)])

    def require_possible(self, calls: Sequence[Json]) -> None:
        """A misspelt tool or argument is never called, whatever the agent does."""
        names = dict.fromkeys([*(tool.name for tool in self.tools), *(call["name"] for call in calls)])
        if self.name not in (*names, *TOOL_CLASSES, *TOOL_CLASSES.values()):
            raise ValueError(
                f"no agent has a tool {self.name!r}. The tools are: {', '.join(names) or 'none'}"
            )
        schemas = [it.schema for it in self.tools if self.name in (it.name, TOOL_CLASSES.get(it.name))]
        if schemas and not any(schema.get("additionalProperties") for schema in schemas):
            known = dict.fromkeys(key for schema in schemas for key in schema.get("properties", ()))
            if unknown := [
                key for key in (*(self.input or ()), *(self.original_input or ())) if key not in known
            ]:
                raise ValueError(
                    f"{self.name} has no argument {unknown[0]!r}. It has: {', '.join(known) or 'none'}"
                )

    def __str__(self) -> str:
        given = f" {label(self.input, 1000)}" if self.input else ""
        asked = f", asked as {label(self.original_input, 1000)}" if self.original_input else ""
        return f"{self.name}{given}{asked}" + (f" ({self.status})" if self.status else "")

    def _differences(self, call: Json, in_doubt: bool = False) -> list[str]:
        if self.name not in (call["name"], call.get("tool")):
            return ["its name"]
        schema = next((tool.schema for tool in self.tools if tool.name == call["name"]), {})
        ran = with_defaults(call.get("input"), schema)
        sides = (
            ("", ran, self.input),
            ("the original ", call.get("originalInput", call.get("input")), self.original_input),
        )
        return [
            f"{side}{key}"
            for side, given, wanted in sides
            for key, value in (wanted or {}).items()
            if not fits_partly(given, {key: value}, in_doubt=in_doubt)
        ] + ["its status"] * (self.status not in (None, call["status"]))

    def _distance(self, call: Json) -> tuple[float, int, float]:
        is_named = self.name in (call["name"], call.get("tool"))
        by_name = 1.0 if is_named else difflib.SequenceMatcher(None, self.name, call["name"]).ratio()
        by_input = difflib.SequenceMatcher(
            None, label(self.input, 300), label(call.get("input"), 300)
        ).ratio()
        was_asked = fits_partly(call.get("originalInput"), self.input)
        return -by_name, len(self._differences(call)) - was_asked, -by_input


def listed(calls: Sequence[Json]) -> str:
    lines = [*map(_line, calls[:_LISTED_MAX])]
    return "\n".join(["The calls:", *lines, *["…"] * (len(calls) > len(lines))]) if calls else "No calls."


def _line(call: Json) -> str:
    given = f" {shown(call['input'])}" if "input" in call else ""
    by = f", by the subagent {call['subagent']}" if "subagent" in call else ""
    asked = f", asked as {shown(call['originalInput'])}" if "originalInput" in call else ""
    return f"{call['name']}{given} ({call['status']}{by}{asked})"
