"""A call, parsed once: the one value that the policy judges, the approver sees and the tool receives."""

from __future__ import annotations

import contextlib
import hashlib
import json
from dataclasses import dataclass, replace
from typing import Any

from perdure.kernel.interfaces.strategies import Tool
from perdure.kernel.tools.arguments import as_sent, relative_paths
from perdure.kernel.tools.functions import Parsed, ParsedInput, declared, defined_with, noted_parses
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.messages import ToolCall
from perdure.kernel.types.schemas import with_defaults
from perdure.kernel.types.text import dump_json, parse_object


@dataclass(frozen=True, slots=True)
class PreparedCall:
    """`call` has the arguments as `tool` will get them, and `sent` those that they were parsed from.

    `parsed` has the same arguments as Python values, if the tool is a typed function or wraps one.
    """

    tool: Tool
    call: ToolCall
    sent: str
    parsed: Parsed | None = None

    @property
    def input(self) -> dict[str, Any]:
        """What to pass to the tool's `execute`."""
        return ParsedInput(self.call.input, self.parsed) if self.parsed else self.call.input

    def revised(self, tool: Tool, call: ToolCall) -> PreparedCall:
        """This call after middleware has had its hands on it. Only a change is parsed."""
        if tool is self.tool and call.arguments == self.call.arguments:
            return self
        sent = as_sent(_input_of(tool, call), self.call.input, parse_object(self.sent))
        return prepare(tool, replace(self.call, arguments=dump_json(sent)))

    def with_input(self, input: dict[str, Any]) -> PreparedCall:
        """This call with values that an earlier pass prepared, as far as their types allow."""
        if self.parsed is None or self.parsed.arguments != self.call.arguments:
            return replace(self, call=replace(self.call, arguments=dump_json(input)))
        parsed = self.parsed.with_input(input)
        return replace(self, call=replace(self.call, arguments=parsed.arguments), parsed=parsed)


def prepare(tool: Tool, call: ToolCall) -> PreparedCall:
    """Parse a call for its tool, or raise `ToolError`. The result is named after the tool that will run."""
    parses: list[Parsed] = []
    noting = noted_parses.set(parses)
    try:
        input = tool.validate(_input_of(tool, call))
        if not isinstance(input, dict):
            raise TypeError(f"{tool.name}'s validate must return the input, not {input!r:.200}")
        for name in input.keys() & declared(tool, "paths"):
            input[name] = relative_paths(input[name])
        arguments = dump_json(input)
        if not parses or parses[-1].arguments != arguments:
            arguments = dump_json(_completed(tool, input, parses))
    finally:
        noted_parses.reset(noting)
    if (tool.name, arguments) == (call.name, call.arguments):
        prepared = call
    else:
        prepared = ToolCall(tool.name, arguments, call.id, call.provider_id)
    return PreparedCall(tool, prepared, call.arguments, parses[-1] if parses else None)


def fingerprint(tool: Tool) -> str:
    """Names one version of a tool, by what the model and the approver are told. Its code is no part."""
    schema = parse_object(dump_json(tool.parameters))
    told = json.dumps([tool.name, tool.description, schema, declared(tool, "version")], sort_keys=True)
    return hashlib.sha256(told.encode()).hexdigest()[:16]


def _completed(tool: Tool, input: dict[str, Any], parses: list[Parsed]) -> dict[str, Any]:
    """Finish the input of a tool that is not simply a typed function."""
    # A wrapper has changed its function's input, or has only borrowed its schema.
    if inner := (parses[-1].tool if parses else defined_with(tool.parameters)):
        with contextlib.suppress(ToolError):  # Then the wrapper has arguments of its own.
            return inner.validate(ParsedInput(input, parses[-1]) if parses else input)
    filled: dict[str, Any] = with_defaults(input, tool.parameters)
    return filled | {name: relative_paths(filled[name]) for name in filled.keys() & declared(tool, "paths")}


def _input_of(tool: Tool, call: ToolCall) -> dict[str, Any]:
    try:
        return call.input
    except ValueError as error:
        raise ToolError(f"Invalid arguments for {tool.name}: {error}") from None
