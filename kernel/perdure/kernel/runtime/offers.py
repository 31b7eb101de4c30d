"""A remote tool's part of a call: offering it, and on a later pass taking what came of that."""

from typing import NoReturn

from perdure.kernel import events as e
from perdure.kernel.core.notices import outcome_unknown
from perdure.kernel.core.state import Call, Wait
from perdure.kernel.core.waits.offer import attempts, may_have_run, next_outcome
from perdure.kernel.interfaces.tool import Tool, ToolContext, ToolOutput
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.tools.remote import RemoteTool
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.remote import REMOTE_TIMEOUT_S_MAX, RemoteToolSpec

_RUNS_MAX = 5  # A retry-safe call may be what kills its workers.
_OFFERS_MAX = 50


def offer(effect: Effect, ctx: ToolContext, tool: RemoteTool) -> NoReturn:
    earlier = attempts(ctx.state.calls[ctx.call_id])
    if sum(getattr(it.result, "outcome", "") == "lost" for it in earlier) >= _RUNS_MAX:
        raise ToolError(f"{_RUNS_MAX} executors in a row vanished while they ran this call.")
    if len(earlier) >= _OFFERS_MAX:
        raise ToolError(f"This call was offered {_OFFERS_MAX} times, and is not offered again.")
    limit_s = effect.plan.task_timeout_s if ctx.in_background else tool.timeout_s
    timeout_s, traceparent = limit_s or REMOTE_TIMEOUT_S_MAX, tool.before_offer(ctx)
    effect.park(
        e.CallOffered(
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
    )


def take_outcome(effect: Effect, call: Call) -> ToolOutput | None:
    """What came of the call's next offer. It is not judged again, as today's rules cannot undo it."""
    if not (wait := next_outcome(call, effect.results_used)):
        return None
    effect.results_used.add(wait.id)
    effect.tool_started |= may_have_run(wait)
    return _output_of(wait)


def tool_for_outcome(call: Call, tool: Tool | None) -> Tool | None:
    """The tool with which to fetch an outcome: a stand-in, if the one that was offered has since changed."""
    wait = next_outcome(call, set())
    if not (wait and isinstance(offered := wait.payload, e.CallOffered)):
        return tool
    if tool and (getattr(tool, "digest", "") == offered.digest or offered.tool != call.call.name):
        return tool
    asks = bool(tool and tool.ask_if_unknown)
    return RemoteTool(RemoteToolSpec(offered.tool, ask_if_unknown=asks), offered.pool)


def _output_of(wait: Wait) -> ToolOutput:
    offered, closed = wait.payload, wait.result
    assert isinstance(offered, e.CallOffered) and isinstance(closed, e.OfferClosed)
    if closed.outcome == "returned":
        return ToolOutput(closed.content, closed.status, closed.images)
    if not wait.claim:
        who = f"No worker of the pool {offered.pool!r}" if offered.pool else "No frontend"
        return ToolOutput(
            f"{who} took this call within {offered.timeout_s:g} s, so it did not run.", "failed"
        )
    if closed.outcome == "lost":
        return ToolOutput(
            outcome_unknown(f"its {'worker' if offered.pool else 'frontend'} went away"), "unknown"
        )
    return ToolOutput(outcome_unknown(f"the limit of {offered.timeout_s:g} s passed"), "unknown")
