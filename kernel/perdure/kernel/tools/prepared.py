"""A call, parsed once: the one value that the policy judges, the approver sees and the tool receives."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from perdure.kernel.interfaces.tool import PreparedCall, Tool, declared, defined_with
from perdure.kernel.tools.arguments import as_sent, relative_paths
from perdure.kernel.tools.functions import Parsed, ParsedInput, noted_parses
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.messages import ToolCall
from perdure.kernel.types.schemas import with_defaults
from perdure.kernel.types.text import dump_json, parse_object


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


def revised(prepared: PreparedCall, tool: Tool, call: ToolCall) -> PreparedCall:
    """A prepared call after middleware has had its hands on it. Only a change is parsed."""
    if tool is prepared.tool and call.arguments == prepared.call.arguments:
        return prepared
    sent = as_sent(_input_of(tool, call), prepared.call.input, parse_object(prepared.sent))
    return prepare(tool, replace(prepared.call, arguments=dump_json(sent)))


def with_input(prepared: PreparedCall, input: dict[str, Any]) -> PreparedCall:
    """A prepared call with values that an earlier pass prepared, as far as their types allow."""
    call, parsed = prepared.call, prepared.parsed
    if parsed is None or parsed.arguments != call.arguments:
        return replace(prepared, call=replace(call, arguments=dump_json(input)))
    parsed = parsed.with_input(input)
    return replace(prepared, call=replace(call, arguments=parsed.arguments), parsed=parsed)


def input_for_tool(prepared: PreparedCall) -> dict[str, Any]:
    return ParsedInput(prepared.call.input, prepared.parsed) if prepared.parsed else prepared.call.input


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
