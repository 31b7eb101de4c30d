"""Putting a tool's question to a person, or finding the answer that an earlier pass waited for."""

from collections.abc import Callable
from dataclasses import replace

from perdure.kernel.core.waits.question import answers_to
from perdure.kernel.events import InputRequest, InputResolved
from perdure.kernel.interfaces.handle import Handle
from perdure.kernel.types.errors import Park, ToolError

_UNUSED_ANSWERS_MAX = 10


async def ask_question(
    effect: Handle,
    request: InputRequest,
    retry_safe: bool,
    for_a_later_pass: Callable[[InputRequest], InputRequest],
) -> str:
    while (answer := _take_answer(effect, request)) is None:
        call = effect.state.calls[request.call_id]
        if effect.parked:  # Another branch of the tool waits, and this one asks on a later pass.
            raise Park
        if call.waits_for:  # A call's questions go one at a time.
            await effect.wait(None)
        elif call.started and not retry_safe:
            await effect.wait(replace(request, id=effect.new_request_id()))
        elif len(answers_to(call)) - len(effect.results_used) >= _UNUSED_ANSWERS_MAX:
            raise ToolError(f"{request.tool} words its question anew on every pass. It must pass ask a key.")
        else:
            effect.park(replace(for_a_later_pass(request), id=effect.new_request_id()))
    if answer.decision == "expired":
        raise ToolError("Nobody answered the question in time.")
    if answer.decision != "allow":
        raise ToolError(f"The question was not answered: {answer.text or 'the person declined'}.")
    return answer.text


def _take_answer(effect: Handle, request: InputRequest) -> InputResolved | None:
    """The first stored answer to this very question that this pass has not used."""
    if effect.closed:
        raise ToolError("The call ended before its question was answered.")
    for asked, answer in answers_to(effect.state.calls[request.call_id]):
        is_same = (asked.key, asked.options) == (request.key, request.options)
        if (
            is_same
            and (request.key or asked.prompt == request.prompt)
            and answer.id not in effect.results_used
        ):
            effect.results_used.add(answer.id)
            return answer
    return None
