"""What becomes of a call that has been under way before: whether it runs again, and what is in doubt."""

from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.core.notices import account_of_steps, outcome_unknown, refusal_of
from perdure.kernel.core.state import Call
from perdure.kernel.core.waits import votes
from perdure.kernel.core.waits.approval import denial_of
from perdure.kernel.core.waits.offer import attempts, may_have_run, next_outcome
from perdure.kernel.core.waits.question import shown_with_question
from perdure.kernel.core.waits.unknown_outcome import settlement_of
from perdure.kernel.interfaces.tool import Tool, ToolOutput, fingerprint, may_rerun
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.types.text import dump_json

_INTERRUPTED = outcome_unknown("the process stopped")


def result_from_history(call: Call, tool: Tool | None) -> ToolOutput | None:
    """The result of a call that must not run, going by its history."""
    if not (call.wait or call.started):
        return None
    if (settlement := settlement_of(call)) and settlement.decision == "allow":
        content = f"[The call was interrupted. A person recorded its result.]\n{settlement.text}"
        return ToolOutput(content, "failed" if settlement.failed else "completed")
    if settlement:
        return ToolOutput(f"{_INTERRUPTED} {settlement.text}".strip(), "unknown")
    if next_outcome(call, set()) and not (call.started_here or denial_of(call)):
        return None  # It has run elsewhere, and its middleware is to see what came of that.
    if call.step_in_doubt or (call.started and not (call.retry_safe and tool and may_rerun(tool))):
        return ToolOutput(_INTERRUPTED, "unknown")
    if call.started and call.started_here and any(map(may_have_run, attempts(call))):
        return ToolOutput(_INTERRUPTED, "unknown")  # The log cannot tell which of a layer's tries was which.
    asked = call.wait and call.wait.payload
    is_rerun = isinstance(asked, e.InputRequest) and asked.kind == "unknown_outcome" and not asked.key
    chosen = asked.fingerprint if is_rerun and isinstance(asked, e.InputRequest) else ""
    if tool and chosen not in ("", fingerprint(tool)):  # It was another version that was to run again.
        return ToolOutput(f"{_INTERRUPTED} The tool {tool.name} has changed since.", "unknown")
    if denial := denial_of(call):
        return ToolOutput(refusal_of(denial), "denied")
    if call.steps and tool and not (may_rerun(tool) or is_rerun):  # Its body would not look for them.
        problem = f"{tool.name} is no longer resumable, so to go on could repeat what this call has done"
        return ToolOutput(f"Outcome unknown: {problem}.", "unknown")
    return None


def with_doubts(call: Call, output: ToolOutput, *, was_not_rerun: bool) -> ToolOutput:
    """A result that says no more than is known, and that names the steps of a call which did not succeed."""
    if was_not_rerun and output.status in ("denied", "failed") and not settlement_of(call):
        output = ToolOutput(f"{_INTERRUPTED} It could not be run again: {output.content}", "unknown")
    if not call.steps:
        return output
    if call.step_in_doubt and output.status != "unknown":
        doubt = outcome_unknown("a step was given up on")
        output = ToolOutput(f"{doubt} The tool said: {output.content}", "unknown")
    return replace(output, content=output.content + account_of_steps(call)) if output.is_error else output


def request_to_settle(effect: Effect, call: Call, tool: Tool, unknown: ToolOutput) -> e.InputRequest | None:
    """The question for a person about an unknown outcome, or about its one step, if one is to be asked."""
    unrecorded = effect.current_pass.doubted if effect.current_pass else ""
    if not (tool.ask_if_unknown or unrecorded) or settlement_of(call) or effect.cancelled:
        return None
    step = (call.step_in_doubt or unrecorded) if may_rerun(tool) else ""
    whose = f"the real result of step {step!r}" if step else "its real result"
    seen = call.approvals[-1] if call.approvals else shown_with_question(call)
    second_person = effect.needs_second_person()
    return e.InputRequest(
        effect.new_request_id(),
        f"{unknown.content} Record {whose}, or have it run again.",
        "unknown_outcome",
        call_id=call.call.id,
        tool=call.call.name,
        arguments=(seen.edit or seen.arguments) if seen else dump_json(effect.plan.redactor(call.call.input)),
        key=step,
        fingerprint=fingerprint(tool),
        requirements=votes.afresh(seen.requirements if seen else ()),
        second_person=second_person,
        started_by=votes.starter_of(effect.state, call.call.id) if second_person else "",
    )
