"""The second half of a turn: one tool call, from its arguments to its one result."""

import asyncio
import inspect
from dataclasses import replace
from functools import partial

from perdure.kernel import events as e
from perdure.kernel.core.limits import RESULT_CHARS_KEPT, RESULT_CHARS_MAX
from perdure.kernel.core.notices import outcome_unknown
from perdure.kernel.core.state import Call
from perdure.kernel.interfaces.contexts import Context
from perdure.kernel.interfaces.middleware import bad_return, compose
from perdure.kernel.interfaces.tool import Tool, ToolContext, ToolOutput, may_rerun
from perdure.kernel.permissions.gate import authorise
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.runtime.interrupted import request_to_settle, result_from_history, with_doubts
from perdure.kernel.runtime.offers import offer, passed_over, take_outcome, tool_for_outcome
from perdure.kernel.tools.functions import to_output
from perdure.kernel.tools.prepared import input_for_tool, prepare, with_input
from perdure.kernel.tools.remote import RemoteTool
from perdure.kernel.types.errors import Park, ToolError, describe, log_tool_fault
from perdure.kernel.types.text import clean_text, dump_json, parse_object

_TASK_STATUS: dict[e.ToolStatus, e.BackgroundStatus] = {"completed": "completed", "cancelled": "cancelled"}


async def call_tool(effect: Effect) -> None:
    ctx = Context(effect, effect.plan)
    call = effect.state.calls[effect.job.key]
    name, tool, was_started = call.call.name, None, call.started
    try:
        tool = await effect.plan.find_tool(ctx, name)
        tool = tool_for_outcome(call, tool) if call.results else tool
        output = result_from_history(call, tool) or await _run(effect, call, tool)
    except (Exception, asyncio.CancelledError) as error:
        effect.reraise_cancellation(error)
        output = ToolOutput(describe(error), "failed")
    if effect.closed:
        return effect.report_late(output.content)
    call = effect.state.calls[effect.job.key]
    if effect.tool_started and output.status in ("failed", "denied") and passed_over(effect, call):
        problem = "middleware tried this call again, and then did not take that try's result"
        output = ToolOutput(f"Outcome unknown: {problem}. An earlier try said: {output.content}", "unknown")
    output = with_doubts(
        call, output, was_not_rerun=was_started and not (effect.start_committed or effect.tool_started)
    )
    if output.status == "unknown" and tool and (request := request_to_settle(effect, call, tool, output)):
        effect.park(request)
    effect.record(_closing_event(ctx, call, output))


async def _run(effect: Effect, call: Call, tool: Tool | None) -> ToolOutput:
    plan = effect.plan
    if tool is None:
        names = ", ".join(spec.name for spec in await plan.specs_for(Context(effect, plan))) or "none"
        raise ToolError(f"There is no tool named {call.call.name!r}. The tools are: {names}.")
    onion = compose(plan.tool_wrappers, partial(_execute, effect))
    prepared = effect.prepared = prepare(tool, call.call)
    try:
        output = await onion(ToolContext(effect, plan, prepared.call, tool, prepared))
        if output is None or inspect.iscoroutine(output):
            raise bad_return("wrap_tool_call", output)
    except Exception as error:
        if effect.parked:
            raise Park from None
        if isinstance(error, ToolError) or not effect.tool_started:
            raise
        # Told only that it failed, the model would make the call again.
        return ToolOutput(outcome_unknown(f"middleware failed ({describe(error)})"), "unknown")
    if effect.parked:  # A layer has caught it. What the call waits for could still make it run.
        raise Park
    return to_output(output)


async def _execute(effect: Effect, ctx: ToolContext) -> ToolOutput:
    """The innermost layer: nothing comes between the gate and the tool, and a parked call has not started."""
    call = effect.state.calls[effect.job.key]
    if call.results and (outcome := take_outcome(effect, call, ctx.tool)):
        return outcome
    if effect.tool_started:  # A layer is trying again, and the last try may have changed the parsed values.
        again = replace(ctx.prepared.call, arguments=ctx.prepared.sent)
        fresh = with_input(prepare(ctx.prepared.tool, again), ctx.prepared.call.input)
        ctx = ctx.replace(prepared=fresh)
    if isinstance(authorised := await authorise(ctx), ToolOutput):
        return authorised
    if isinstance(authorised.tool, RemoteTool):
        await offer(effect, authorised, authorised.tool)
        return await _execute(effect, ctx)
    ctx, tool, input = authorised, authorised.tool, input_for_tool(authorised.prepared)
    effect.announce(e.ToolCallStart(ctx.call_id, may_rerun(tool), _changed_arguments(effect, ctx)))
    await effect.begin()
    effect.tool_started, effect.current_pass = True, None
    timeout_s = effect.plan.task_timeout_s if ctx.in_background else tool.timeout_s
    timeout = effect.timeout = asyncio.timeout(timeout_s)
    try:
        async with timeout:
            result = await tool.execute(input, ctx)
        if effect.parked:  # The tool has caught it, as `gather` does with `return_exceptions`.
            raise Park
        return to_output(result)
    except asyncio.CancelledError as error:
        effect.reraise_cancellation(error)
        return ToolOutput("Something that the tool was waiting for was cancelled.", "failed")
    except (Exception, SystemExit) as error:
        if effect.parked:  # It tripped over the park. A fault of its own will come again on the last pass.
            return _unwound(effect, Park())
        if timeout.expired():
            return ToolOutput(outcome_unknown(f"the limit of {timeout_s:g} s passed"), "unknown")
        log_tool_fault(tool.name, error)
        return ToolOutput(describe(error), "failed")
    except (Park, BaseExceptionGroup) as unwinding:
        return _unwound(effect, unwinding)
    finally:
        effect.timeout = None


def _unwound(effect: Effect, unwinding: BaseException) -> ToolOutput:
    """Let a park pass, unless the tool unwound at a step that may have run before."""
    if not (step := effect.current_pass and effect.current_pass.doubted):
        raise unwinding
    effect.parked = False
    if (record := effect.state.calls[effect.job.key].steps.get(step)) and record.start:
        return ToolOutput(f"Outcome unknown: step {step!r} was interrupted on an earlier pass.", "unknown")
    problem = f"the tool has changed since this call began, and step {step!r} may have run under another name"
    return ToolOutput(f"Outcome unknown: {problem}.", "unknown")


def _changed_arguments(effect: Effect, ctx: ToolContext) -> str:
    """What the tool gets, if the log would otherwise tell of other values."""
    logged, prepared = effect.state.calls[ctx.call_id].call, ctx.prepared
    if prepared.call.arguments == logged.arguments:
        return ""
    sent = parse_object(prepared.sent or "{}")
    given = {name: value for name, value in prepared.call.input.items() if name in sent}
    return "" if given == logged.input else dump_json(effect.plan.redactor(given))


def _closing_event(ctx: Context, call: Call, output: ToolOutput) -> e.StoredEvent:
    content = output.content
    if len(content) > RESULT_CHARS_KEPT:
        used = sum(len(other.result.content) for other in ctx.state.calls.values() if other.result)
        if len(content) > (room := max(RESULT_CHARS_MAX - used, RESULT_CHARS_KEPT)):
            content = f"{content[:room]}\n[{len(content) - room} more characters were cut]"
    content = clean_text(content)
    if task := ctx.state.tasks.get(call.call.id):
        status = _TASK_STATUS.get(output.status, "failed")
        return e.BackgroundCompleted(task.start.id, task.start.label, content, status)
    return e.ToolResult(call.call.id, call.call.name, content, output.status, output.images)
