"""The second half of a turn: one tool call, from its arguments to its one result."""

import asyncio
import inspect
from dataclasses import replace
from functools import partial

from perdure.kernel import events as e
from perdure.kernel.core.limits import RESULT_CHARS_KEPT, RESULT_CHARS_MAX
from perdure.kernel.core.notices import account_of_steps, outcome_unknown, refusal_of
from perdure.kernel.core.state import Call
from perdure.kernel.core.waits import votes
from perdure.kernel.core.waits.approval import denial_of
from perdure.kernel.core.waits.question import shown_with_question
from perdure.kernel.core.waits.unknown_outcome import settlement_of
from perdure.kernel.interfaces.contexts import Context
from perdure.kernel.interfaces.middleware import bad_return, compose
from perdure.kernel.interfaces.tool import Tool, ToolContext, ToolOutput, fingerprint, may_rerun
from perdure.kernel.permissions.gate import authorise
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.tools.functions import to_output
from perdure.kernel.tools.prepared import input_for_tool, prepare, with_input
from perdure.kernel.types.errors import Park, ToolError, describe
from perdure.kernel.types.text import clean_text, dump_json

_TASK_STATUS: dict[e.ToolStatus, e.BackgroundStatus] = {"completed": "completed", "cancelled": "cancelled"}


async def call_tool(effect: Effect) -> None:
    ctx = Context(effect, effect.plan)
    call = effect.state.calls[effect.job.key]
    name, tool, was_started = call.call.name, None, call.started
    try:
        tool = await effect.plan.find_tool(ctx, name)
        output = _settled(call, tool) or await _run(effect, call, tool)
    except (Exception, asyncio.CancelledError) as error:
        effect.reraise_cancellation(error)
        output = ToolOutput(describe(error), "failed")
    if effect.closed:
        return effect.report_late(output.content)
    call = effect.state.calls[effect.job.key]
    if was_started and not effect.start_committed and output.status in ("denied", "failed"):
        output = ToolOutput(f"{_INTERRUPTED} It could not be run again: {output.content}", "unknown")
    if call.step_in_doubt and output.status != "unknown":
        output = ToolOutput(
            f"{outcome_unknown('a step was given up on')} The tool said: {output.content}", "unknown"
        )
    if call.steps and output.is_error:
        output = replace(output, content=output.content + account_of_steps(call))
    unrecorded = effect.current_pass.doubted if effect.current_pass else ""
    if (
        output.status == "unknown"
        and tool
        and (tool.ask_if_unknown or unrecorded)
        and not (settlement_of(call) or effect.cancelled)
    ):
        step = (call.step_in_doubt or unrecorded) if may_rerun(tool) else ""
        seen = call.approvals[-1] if call.approvals else shown_with_question(call)
        shown = (seen.edit or seen.arguments) if seen else dump_json(effect.plan.redactor(call.call.input))
        whose = f"the real result of step {step!r}" if step else "its real result"
        prompt = f"{output.content} Record {whose}, or have it run again."
        request = e.InputRequest(
            effect.new_request_id(), prompt, "unknown_outcome", (), call.call.id, name, shown, key=step
        )
        if effect.needs_second_person():
            request = replace(
                request, second_person=True, started_by=votes.starter_of(effect.state, call.call.id)
            )
        requirements = votes.afresh(seen.requirements if seen else ())
        effect.park(replace(request, fingerprint=fingerprint(tool), requirements=requirements))
    effect.record(_closing_event(ctx, call, output))


_INTERRUPTED = outcome_unknown("the process stopped")


def _settled(call: Call, tool: Tool | None) -> ToolOutput | None:
    """The result of a call that must not run, going by its history."""
    if not (call.wait or call.started):
        return None
    if (settlement := settlement_of(call)) and settlement.decision == "allow":
        content = f"[The call was interrupted. A person recorded its result.]\n{settlement.text}"
        return ToolOutput(content, "failed" if settlement.failed else "completed")
    if settlement:
        return ToolOutput(f"{_INTERRUPTED} {settlement.text}".strip(), "unknown")
    if call.step_in_doubt or (call.started and not (call.retry_safe and tool and may_rerun(tool))):
        return ToolOutput(_INTERRUPTED, "unknown")
    asked = call.wait and call.wait.payload
    chosen = (
        asked.fingerprint
        if isinstance(asked, e.InputRequest) and not (asked.kind == "question" or asked.key)
        else ""
    )
    if tool and chosen and chosen != fingerprint(tool):  # It was another version that was to run again.
        return ToolOutput(f"{_INTERRUPTED} The tool {tool.name} has changed since.", "unknown")
    return ToolOutput(refusal_of(denial), "denied") if (denial := denial_of(call)) else None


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
        if isinstance(error, ToolError) or not effect.tool_started:
            raise
        # Told only that it failed, the model would make the call again.
        return ToolOutput(outcome_unknown(f"middleware failed ({describe(error)})"), "unknown")
    return to_output(output)


async def _execute(effect: Effect, ctx: ToolContext) -> ToolOutput:
    """The innermost layer: nothing comes between the gate and the tool, and a parked call has not started."""
    if effect.tool_started:  # A layer is trying again, and the last try may have changed the parsed values.
        again = replace(ctx.prepared.call, arguments=ctx.prepared.sent)
        fresh = with_input(prepare(ctx.prepared.tool, again), ctx.prepared.call.input)
        ctx = ctx.replace(prepared=fresh)
    if isinstance(authorised := await authorise(ctx), ToolOutput):
        return authorised
    ctx, tool, input = authorised, authorised.tool, input_for_tool(authorised.prepared)
    effect.announce(e.ToolCallStart(ctx.call_id, may_rerun(tool)))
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
        if timeout.expired():
            return ToolOutput(outcome_unknown(f"the limit of {timeout_s:g} s passed"), "unknown")
        return ToolOutput(describe(error), "failed")
    except (Park, BaseExceptionGroup):
        if not (step := effect.current_pass and effect.current_pass.doubted):
            raise
        effect.parked = False
        problem = (
            f"the tool has changed since this call began, and step {step!r} may have run under another name"
        )
        return ToolOutput(f"Outcome unknown: {problem}.", "unknown")
    finally:
        effect.timeout = None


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
