"""How a call waits for a person or a subagent: it logs what it waits for, and unwinds.

When the answer is in the log, any process enters the middleware onion again from the top.
"""

from __future__ import annotations

import asyncio
import hashlib
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from perdure.kernel.errors import Park, ToolError
from perdure.kernel.events import InputRequest, Request, SubagentCompleted, SubagentStarted
from perdure.kernel.text import clean_text

if TYPE_CHECKING:
    from perdure.kernel.contexts import ToolContext
    from perdure.kernel.effect import Effect


def park_on(effect: Effect, request: Request) -> NoReturn:
    effect.record(replace(request, id=effect.session.new_request_id()))
    raise Park


def idempotency_key(ctx: ToolContext) -> str:
    asked_at = ctx.state.calls[ctx.call_id].asked_at
    return hashlib.sha256(f"{ctx.session_id}\0{ctx.call_id}\0{asked_at!r}".encode()).hexdigest()[:32]


async def ask_question(ctx: ToolContext, request: InputRequest) -> str:
    effect, session = ctx.effect, ctx.effect.session
    # Questions go one at a time, so the nth answer in the log belongs to the nth question asked.
    index, effect.questions = effect.questions, effect.questions + 1

    def answered(count: int) -> bool:
        return effect.closed or len(session.state.calls[ctx.call_id].answers) >= count

    await session.until(lambda: answered(index))
    if not answered(index + 1):
        if ctx.tool.retry_safe or not ctx.state.calls[ctx.call_id].started:
            park_on(effect, request)
        effect.record(replace(request, id=session.new_request_id()))
        session.advance()
        left_s = _stop_clock(effect.timeout)
        await session.until(lambda: answered(index + 1))
        await effect.commit()
        if effect.timeout and left_s is not None and not effect.closed:
            effect.timeout.reschedule(asyncio.get_running_loop().time() + left_s)
    if effect.closed:
        raise ToolError("The call ended before its question was answered.")
    answer = ctx.state.calls[ctx.call_id].answers[index]
    if answer.decision == "expired":
        raise ToolError("Nobody answered the question in time.")
    if answer.decision != "allow":
        raise ToolError(f"The question was not answered: {answer.text or 'the person declined'}.")
    return answer.text


def _stop_clock(timeout: asyncio.Timeout | None) -> float | None:
    """Time spent waiting for a person does not count against the tool. Return what it has left."""
    if timeout is None or (when := timeout.when()) is None:
        return None
    timeout.reschedule(None)
    return when - asyncio.get_running_loop().time()


def delegate(ctx: ToolContext, agent: str, prompt: str, traceparent: str) -> SubagentCompleted:
    if result := ctx.state.calls[ctx.call_id].child_result:
        return result
    if not ctx.effect.session.host.durable:
        raise ToolError("Child sessions need the daemon. In a library, call the other agent's send().")
    if not ctx.tool.retry_safe:
        raise ToolError(f"{ctx.tool.name} must be retry-safe to delegate, because it runs again afterwards.")
    child = f"sub-{ctx.idempotency_key[:16]}"
    ctx.effect.record(SubagentStarted(ctx.call_id, child, agent, clean_text(prompt), traceparent))
    raise Park
