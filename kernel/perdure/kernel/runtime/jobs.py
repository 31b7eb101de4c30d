"""What each kind of job does. The two large ones have files of their own."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from perdure.kernel.core.commands import Answer
from perdure.kernel.core.decide import JobKind, outcome
from perdure.kernel.core.limits import AFTER_AGENT_TIMEOUT_S
from perdure.kernel.core.waits.shared_budget import shared_budget_request
from perdure.kernel.core.waits.votes import HANDLER
from perdure.kernel.events import ApprovalRequest, Compaction, Diagnostic, Request
from perdure.kernel.interfaces.calling import call_without_blocking, is_async
from perdure.kernel.interfaces.contexts import Context, TurnContext
from perdure.kernel.interfaces.middleware import run_lifecycle
from perdure.kernel.interfaces.strategies import Approval
from perdure.kernel.permissions.approvers import read_groups
from perdure.kernel.runtime import subagents
from perdure.kernel.runtime.call_model import call_model
from perdure.kernel.runtime.call_tool import call_tool
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.runtime.run_task import run_task
from perdure.kernel.types.errors import RefusedError, describe
from perdure.kernel.types.text import dump_json
from perdure.kernel.window.compacting import compact_on_request

_WRONG_PEOPLE_MAX = 5


async def ask(effect: Effect) -> None:
    """Put a request to the agent's handler. Its answer is a command like anyone else's."""
    await effect.commit()
    try:
        await _get_an_answer(effect)
    except (Exception, asyncio.CancelledError) as error:
        effect.reraise_cancellation(error)
        cause = str(error) if isinstance(error, RefusedError) else f"the handler failed: {describe(error)}"
        effect.session.commands.post(Answer(effect.job.key, allow=False, text=cause))


async def _get_an_answer(effect: Effect) -> None:
    """An answer from the wrong person leaves the request open, but a handler may give the same for ever."""
    note = ""
    for tries_left in reversed(range(_WRONG_PEOPLE_MAX)):
        request = effect.session.state.requests[effect.job.key]
        reply = await _handler_reply(
            effect, replace(request, note=note) if note and isinstance(request, ApprovalRequest) else request
        )
        try:
            await effect.session.commands.submit(as_command(request.id, reply))
            return
        except RefusedError as refusal:
            if not (tries_left and "needs" in refusal.details):
                raise
            note = f"The last answer was refused: {refusal}."


def as_command(request_id: str, reply: Approval) -> Answer:
    edit, groups = "" if reply.input is None else dump_json(reply.input), read_groups(reply.groups, "groups")
    return Answer(
        request_id, reply.allow, reply.reason, edit, reply.always, groups=groups, by=reply.by or HANDLER
    )


async def _handler_reply(effect: Effect, request: Request) -> Approval:
    plan = effect.plan
    reply: Approval | bool | str
    if isinstance(request, ApprovalRequest):
        if plan.approval_handler is None:
            return Approval(False, "it needs approval, and the agent has no approval handler")
        reply = await _call_handler(effect, plan.approval_handler, request)
        if not isinstance(reply, Approval | bool):
            raise TypeError(f"it must return True, False or an Approval, not {reply!r}")
        return reply if isinstance(reply, Approval) else Approval(reply)
    if plan.input_handler is None:
        return Approval(False, "the agent has no input handler")
    reply = await _call_handler(effect, plan.input_handler, request)
    if isinstance(reply, Approval):
        return reply
    if not isinstance(reply, str):
        raise TypeError(f"it must return text or an Approval, not {reply!r}")
    # A handler that passes on whatever was typed must not spend more, or repeat a call, by accident.
    agrees = reply.strip().lower() in ("y", "yes") if request.kind == "budget" else bool(reply.strip())
    return Approval(agrees, reply)


async def _call_handler(effect: Effect, handler: Callable[[Any], Any], request: Request) -> Any:
    def in_its_turn() -> object:
        # Held by the thread, which may still be prompting after its request has expired.
        with effect.session.host.handler_lock:
            return None if effect.cancelled else handler(request)

    return await (
        call_without_blocking(handler, request) if is_async(handler) else call_without_blocking(in_its_turn)
    )


async def wrap_up(effect: Effect) -> None:
    """Run the `after_agent` hooks. The run's outcome is settled, so a hook that fails cannot change it."""
    await effect.commit()
    run = effect.session.state.run
    if run and run.stopping:
        ctx, done = TurnContext(effect, effect.plan), outcome(run, run.stopping)
        for layer in reversed(effect.plan.middleware):
            try:
                async with asyncio.timeout(AFTER_AGENT_TIMEOUT_S):
                    await run_lifecycle([layer], "after_agent", ctx, done)
            except (Exception, asyncio.CancelledError) as error:
                effect.reraise_cancellation(error)
                effect.record(Diagnostic(describe(error), "after_agent_failed", "error"))


async def check_budgets(effect: Effect) -> None:
    """Return if the next turn may start. A step needs no commit for this: its usage went with its call."""
    if effect.session.journal.is_holding("model_call_end", "compaction", "budget_raised"):
        await effect.commit()
    if shortfall := await effect.session.host.shortfall(effect.state):
        effect.park(shared_budget_request(effect.state, shortfall, effect.new_request_id()))


async def compact(effect: Effect) -> None:
    """A summary is a model call too. There may be no run to park, so a spent budget refuses it."""
    host = effect.session.host
    if host.shares_budgets(effect.state):
        await effect.commit()
        if shortfall := await host.shortfall(effect.state):
            tokens = effect.state.view.tokens
            return effect.record(
                Diagnostic(f"Nothing was compacted. {shortfall.problem}", "compaction_failed", "error"),
                Compaction(reason="requested", tokens_before=tokens, tokens_after=tokens),
            )
    await compact_on_request(Context(effect, effect.plan), effect.plan.compactor)


JOBS: dict[JobKind, Callable[[Effect], Awaitable[None]]] = {
    "call_model": call_model,
    "call_tool": call_tool,
    "run_task": run_task,
    "compact": compact,
    "check_budgets": check_budgets,
    "wrap_up": wrap_up,
    "ask": ask,
    "start_child": subagents.start_child,
    "stop_child": subagents.stop_child,
    "report": subagents.report_to_parent,
}

UNLOGGED_JOBS: frozenset[JobKind] = frozenset({"wrap_up", "start_child", "stop_child", "check_budgets"})
"""Safe to repeat, and done once by each process that drives the session."""
