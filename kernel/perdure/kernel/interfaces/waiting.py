"""How a call waits for a person or a subagent: it logs what it waits for, and unwinds.

When the answer is in the log, any process enters the middleware onion again from the top.
"""

from __future__ import annotations

import asyncio
import hashlib
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from perdure.kernel.events import InputRequest, InputResolved, Request, SubagentCompleted, SubagentStarted
from perdure.kernel.tools.prepared import fingerprint
from perdure.kernel.types.errors import Park, ToolError
from perdure.kernel.types.text import clean_text, dump_json

if TYPE_CHECKING:
    from perdure.kernel.interfaces.contexts import ToolContext
    from perdure.kernel.runtime.effect import Effect

_UNUSED_ANSWERS_MAX = 10


def park_on(effect: Effect, request: Request) -> NoReturn:
    effect.record(replace(request, id=effect.session.new_request_id()))
    raise Park


def idempotency_key(ctx: ToolContext) -> str:
    asked_at = ctx.state.calls[ctx.call_id].asked_at
    return hashlib.sha256(f"{ctx.session_id}\0{ctx.call_id}\0{asked_at!r}".encode()).hexdigest()[:32]


async def ask_question(ctx: ToolContext, request: InputRequest) -> str:
    effect, session = ctx.effect, ctx.effect.session

    def is_free() -> bool:  # A call's questions go one at a time.
        return effect.closed or not session.state.calls[ctx.call_id].waits_for

    while (answer := _take_answer(ctx, request)) is None:
        if not is_free():
            await session.until(is_free)
            continue
        if ctx.tool.retry_safe or not ctx.state.calls[ctx.call_id].started:
            park_on(effect, _for_a_later_pass(ctx, request))
        effect.record(replace(request, id=session.new_request_id()))
        session.advance()
        left_s = _stop_clock(effect.timeout)
        await session.until(is_free)
        await effect.commit()
        if effect.timeout and left_s is not None and not effect.closed:
            effect.timeout.reschedule(asyncio.get_running_loop().time() + left_s)
    if answer.decision == "expired":
        raise ToolError("Nobody answered the question in time.")
    if answer.decision != "allow":
        raise ToolError(f"The question was not answered: {answer.text or 'the person declined'}.")
    return answer.text


def _take_answer(ctx: ToolContext, request: InputRequest) -> InputResolved | None:
    """The first stored answer to this very question that this pass has not used."""
    if ctx.effect.closed:
        raise ToolError("The call ended before its question was answered.")
    for asked, answer in ctx.state.calls[ctx.call_id].answers:
        is_same = (asked.key, asked.options) == (request.key, request.options)
        if (
            is_same
            and (request.key or asked.prompt == request.prompt)
            and answer.id not in ctx.effect.answers_used
        ):
            ctx.effect.answers_used.add(answer.id)
            return answer
    return None


def _for_a_later_pass(ctx: ToolContext, request: InputRequest) -> InputRequest:
    """The question, with what the pass that gets its answer must know of this one."""
    if len(ctx.state.calls[ctx.call_id].answers) - len(ctx.effect.answers_used) >= _UNUSED_ANSWERS_MAX:
        raise ToolError(f"{ctx.tool.name} words its question anew on every pass. It must pass ask a key.")
    input = ctx.prepared.call.input
    shown = "" if input == ctx.state.calls[ctx.call_id].call.input else dump_json(ctx.plan.redactor(input))
    return replace(request, arguments=shown, fingerprint=fingerprint(ctx.tool))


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
    version = fingerprint(ctx.tool)
    ctx.effect.record(SubagentStarted(ctx.call_id, child, agent, clean_text(prompt), traceparent, version))
    raise Park
