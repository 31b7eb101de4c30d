"""What the JSON and ReAct codecs share: tools are described in the prompt, and calls travel as text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from perdure.kernel.codecs import replies
from perdure.kernel.codecs.lenient import closing_tags_outside_json
from perdure.kernel.codecs.thinking import split_thinking
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import Message, ToolCall, ToolResultBlock
from perdure.kernel.types.model import ModelRequest, ModelResponse, ToolSpec

# Small models tend to make the same call again.
_AFTER_RESULTS = (
    "\n\nDo not repeat this call. Give the final answer now, unless the request needs another call first."
)


def describe_tools(tools: Sequence[ToolSpec]) -> str:
    """List tools for a system prompt."""
    lines = [f"- {tool.name}: {tool.description}\n  Input schema: {tool.parameters}" for tool in tools]
    return "\n".join(["You have these tools:", *lines])


def encode_as_text(
    request: ModelRequest,
    instructions: str,
    write_reply: Callable[[Message], str],
    write_result: Callable[[str, ToolResultBlock], str],
) -> ModelRequest:
    """Rewrite `request` for a provider that knows no tools. No message depends on a later one."""

    def encode_messages() -> Iterator[Message]:
        unanswered: dict[str, str] = {}
        for message in request.messages:
            if message.role == "assistant":
                unanswered = {call.id: call.name for call in message.tool_calls}
                yield replies.rewrite(message, "", write_reply(message))
            elif message.role == "tool":
                for result in message.tool_results:
                    text = write_result(unanswered.pop(result.call_id, "the tool"), result)
                    yield Message.user(text if unanswered else text + _AFTER_RESULTS, *result.images)
            else:
                yield message

    system = f"{request.system}\n\n{instructions}" if request.system else instructions
    return replace(request, system=system, messages=tuple(encode_messages()), tools=())


def decode_text(response: ModelResponse, read: Callable[[str], tuple[str, str | list[ToolCall]]]) -> Message:
    """Decode a reply with `read`, which gives the thought in its text, and the answer or the calls."""
    message = response.message
    thinking, text = split_thinking(message.text, closing_tags_outside_json(message.text))
    if response.finish_reason == "refusal":
        try:
            _, refusal = read(text)
        except CodecError:
            refusal = text
        return replies.rewrite(message, thinking, refusal if isinstance(refusal, str) else "")
    if message.tool_calls:  # The server recognised the calls by itself.
        replies.refuse_cut_off(response, message.tool_calls[-1].arguments)
        return replies.rewrite(message, thinking, "", replies.checked_calls(message.tool_calls))
    if not text.strip():
        raise replies.empty_reply(response)

    try:
        thought, outcome = read(text)
    except CodecError:
        replies.refuse_cut_off(response, text)
        raise
    thinking = f"{thinking}\n\n{thought}".strip()
    if not isinstance(outcome, str):
        return replies.rewrite(message, thinking, "", outcome)
    if not outcome.strip():
        raise replies.empty_reply(response)
    return replies.rewrite(message, thinking, outcome)
