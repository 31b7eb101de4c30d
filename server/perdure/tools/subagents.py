"""The `subagent` tool, which hands work to another hosted agent in a child session."""

import sys
from collections.abc import Mapping
from typing import Any

from perdure.kernel import SubagentCompleted, Tool, ToolContext, ToolError, ToolOutput, define_tool

_LABEL_CHARS_MAX = 80


def subagent_tool(agents: Mapping[str, str], *, max_depth: int = 3, max_count: int = 50) -> Tool:
    """Make the tool. `agents` maps the names that it may delegate to, to their descriptions.

    A child is at most `max_depth` levels below the session that a person started, and one session starts
    at most `max_count` children in its life.
    """

    async def subagent(ctx: ToolContext, agent: str, prompt: str, background: bool = False) -> ToolOutput:
        """Hand a task to another agent, and get its final answer.

        Args:
            agent: Which agent to ask.
            prompt: The whole task. The agent sees nothing else of this conversation.
            background: Carry on meanwhile, and be told when it has finished.
        """
        if agent not in agents:
            raise ToolError(f"There is no subagent named {agent!r}. The subagents are: {', '.join(agents)}.")
        if not prompt.strip():
            raise ToolError("The prompt is empty. Say what the subagent should do.")
        # The call runs again once its child has reported, and that child has been counted by then.
        if not ctx.state.calls[ctx.call_id].closed("subagent"):
            _check_limits(ctx, max_depth, max_count)
        if background and not ctx.in_background:
            task = ctx.move_to_background(" ".join(f"{agent}: {prompt}".split())[:_LABEL_CHARS_MAX])
            return ToolOutput(f"Started {agent} as the background task {task}. You will be told its result.")
        return _result(agent, await ctx.delegate(agent, prompt, traceparent=current_traceparent()))

    tool = define_tool(subagent, timeout_s=None, retry_safe=True)
    listed = (f"- {name}: {about}" if about else f"- {name}" for name, about in agents.items())
    tool.description = "\n".join([tool.description, "The agents are:", *listed])
    properties: dict[str, Any] = dict(tool.parameters["properties"])
    properties["agent"] = {**properties["agent"], "enum": list(agents)}
    tool.parameters = {**tool.parameters, "properties": properties}
    return tool


def _check_limits(ctx: ToolContext, max_depth: int, max_count: int) -> None:
    state = ctx.state
    if state.created and len(state.created.ancestors) >= max_depth:
        raise ToolError(
            f"Subagents may nest only {max_depth} deep (max_subagent_depth). Do the work yourself."
        )
    if state.children_started >= max_count:
        raise ToolError(
            f"This session has used all its {max_count} subagents (max_subagents). Do the work yourself."
        )


def current_traceparent() -> str:
    if "opentelemetry.trace" not in sys.modules:  # Then no span is open, and the import is slow.
        return ""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return headers.get("traceparent", "")


def _result(agent: str, child: SubagentCompleted) -> ToolOutput:
    last_words = f" Its last words: {child.text}" if child.text else ""
    match child.reason:
        case "stop":
            return ToolOutput(child.text or f"{agent} finished without an answer.")
        case "max_turns":
            return ToolOutput(f"{agent} used all its turns before it finished.{last_words}", "failed")
        case "aborted":
            return ToolOutput(f"{agent} was cancelled before it finished.{last_words}", "cancelled")
        case "error":
            return ToolOutput(f"{agent} failed: {child.text}", "failed")
