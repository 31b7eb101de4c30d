"""A remote tool's part of a call: offering it, and on a later pass taking what came of that."""

import asyncio

from perdure.kernel import events as e
from perdure.kernel.core.notices import outcome_unknown
from perdure.kernel.core.state import Call, Wait
from perdure.kernel.core.waits.offer import attempts, may_have_run, next_outcome
from perdure.kernel.interfaces.tool import Tool, ToolContext, ToolOutput
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.tools.remote import RemoteTool
from perdure.kernel.types.errors import Park, ToolError
from perdure.kernel.types.remote import REMOTE_TIMEOUT_S_MAX, RemoteToolSpec

_RUNS_MAX = 5  # A retry-safe call may be what kills its workers.
_OFFERS_MAX = 50


class _StandIn(RemoteTool):
    """For a tool that has changed or gone since it ran. It only carries the outcome to the middleware."""


async def offer(effect: Effect, ctx: ToolContext, tool: RemoteTool) -> None:
    """Park or, if a tool of this process has already run for the call, wait in memory."""
    call = ctx.state.calls[ctx.call_id]
    if effect.parked:  # A layer has made two tries at once. The second comes again on the next pass.
        raise Park
    if call.waits_for:
        raise ToolError("This call is already waiting for something, so this try did not run.")
    earlier = attempts(call)
    if sum(getattr(it.result, "outcome", "") == "lost" for it in earlier) >= _RUNS_MAX:
        raise ToolError(f"{_RUNS_MAX} executors in a row vanished while they ran this call.")
    if len(earlier) >= _OFFERS_MAX:
        raise ToolError(f"This call was offered {_OFFERS_MAX} times, and is not offered again.")
    limit_s = effect.plan.task_timeout_s if ctx.in_background else tool.timeout_s
    timeout_s, traceparent = limit_s or REMOTE_TIMEOUT_S_MAX, tool.before_offer(ctx)
    offered = e.CallOffered(
        effect.session.host.new_id(),
        ctx.call_id,
        tool.name,
        ctx.prepared.call.arguments,
        tool.pool,
        tool.digest,
        tool.retry_safe,
        timeout_s,
        effect.now() + timeout_s,
        ctx.idempotency_key,
        traceparent,
    )
    effect.session.host.announce_offer(offered)
    if not call.started_here:
        effect.park(offered)
    await effect.wait(offered)
    if effect.closed:
        raise asyncio.CancelledError


def take_outcome(effect: Effect, call: Call, tool: Tool) -> ToolOutput | None:
    """What came of the call's next offer. It is not judged again, as today's rules cannot undo it."""
    if call.started_here and not isinstance(tool, RemoteTool):  # This is the try that ran here.
        return None
    if not (wait := next_outcome(call, effect.results_used)):
        changed = f"The tool {tool.name} has changed since this call began, so it was not run again."
        return ToolOutput(changed, "failed") if isinstance(tool, _StandIn) else None
    effect.results_used.add(wait.id)
    effect.tool_started |= may_have_run(wait)
    return _output_of(wait, call)


def passed_over(effect: Effect, call: Call) -> bool:
    """Whether a layer has stopped short of a try that it made on an earlier pass, and that may have run."""
    used = set(effect.results_used)
    while wait := next_outcome(call, used):
        if may_have_run(wait):
            return True
        used.add(wait.id)
    return False


def tool_for_outcome(call: Call, tool: Tool | None) -> Tool | None:
    """The tool with which to fetch an outcome: a stand-in, if the one that was offered has since changed."""
    wait = next_outcome(call, set())
    if not (wait and isinstance(offered := wait.payload, e.CallOffered)):
        return tool
    if tool and (getattr(tool, "digest", "") == offered.digest or offered.tool != call.call.name):
        return tool
    asks = bool(tool and tool.ask_if_unknown)
    return _StandIn(RemoteToolSpec(offered.tool, ask_if_unknown=asks), offered.pool)


def _output_of(wait: Wait, call: Call) -> ToolOutput:
    offered, closed = wait.payload, wait.result
    assert isinstance(offered, e.CallOffered) and isinstance(closed, e.OfferClosed)
    if closed.outcome == "returned":
        content = closed.content
        # A model sees no status, so the words must say it.
        if closed.status == "unknown" and not content.startswith("Outcome unknown"):
            content = f"{outcome_unknown('its executor gave up')} {content}".strip()
        return ToolOutput(content, closed.status, closed.images)
    if not wait.claim:
        who = f"No worker of the pool {offered.pool!r}" if offered.pool else "No frontend"
        so = "it was not run again" if call.started else "it did not run"
        return ToolOutput(f"{who} took this call within {offered.timeout_s:g} s, so {so}.", "failed")
    if closed.outcome == "lost":
        return ToolOutput(
            outcome_unknown(f"its {'worker' if offered.pool else 'frontend'} went away"), "unknown"
        )
    return ToolOutput(outcome_unknown(f"the limit of {offered.timeout_s:g} s passed"), "unknown")
