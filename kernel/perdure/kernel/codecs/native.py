"""The codec for a provider's own function calling."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar

from perdure.kernel.codecs import replies
from perdure.kernel.codecs.lenient import closing_tags_outside_json
from perdure.kernel.codecs.markup import MARKER, MarkupFilter, find_markup, parse_markup
from perdure.kernel.codecs.thinking import OPENING_TAG, ThinkingFilter, split_thinking
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.messages import ImageBlock, Message, ToolCall
from perdure.kernel.types.model import ModelRequest, ModelResponse


@dataclass(frozen=True, slots=True, kw_only=True)
class NativeCodec:
    """A codec that uses the provider's own function calling. Text streams through.

    Some servers pass a call on as text, such as `<tool_call>{...}</tool_call>`. That is a `CodecError`,
    unless `text_calls` says to run it. An example in quotes or a code fence is only ever text.
    """

    name: ClassVar[str] = "native"
    text_calls: bool = False

    def encode(self, request: ModelRequest) -> ModelRequest:
        # With tools, a schema for the whole reply would keep many servers from calling any.
        if request.output_schema is None or request.tools:
            return request
        return replace(request, response_schema=request.output_schema)

    def decode(self, response: ModelResponse, request: ModelRequest) -> Message:
        message = response.message
        written, calls = message.text, message.tool_calls
        thinking, text = split_thinking(written, _ends_of_reasoning(written))
        if response.finish_reason == "refusal":
            return replies.rewrite(message, thinking, text)

        if request.tools and (start := find_markup(text, request)) is not None:
            if not calls:
                replies.refuse_cut_off(response, text)
                if not self.text_calls:
                    raise CodecError("a tool call was written as plain text", text)
                calls = parse_markup(text, start)
            text = text[:start]
        if calls:
            replies.refuse_cut_off(response, calls[-1].arguments)
        elif not text.strip() and not any(isinstance(block, ImageBlock) for block in message.content):
            raise replies.empty_reply(response)
        elif response.finish_reason == "tool_calls" and request.tools:  # The text only leads up to the call.
            raise CodecError("the reply ended with a tool call, but none arrived", text)

        checked = replies.checked_calls(calls)
        if text != written:
            return replies.rewrite(message, thinking, text, checked)
        if checked == calls:
            return message
        mended = iter(checked)
        blocks = [next(mended) if isinstance(block, ToolCall) else block for block in message.content]
        return Message("assistant", tuple(blocks))

    def text_filter(self, request: ModelRequest) -> Callable[[str], str]:
        return ThinkingFilter(MarkupFilter(request) if request.tools else str)

    def repair_prompt(self, error: CodecError) -> str:
        return replies.repair_prompt(
            error,
            "Reply again. Either give your answer, or call a tool through function calling, "
            "with one complete JSON object as its arguments.",
        )


def _ends_of_reasoning(text: str) -> list[re.Match[str]]:
    """The first closing tag, unless this is an answer that explains such tags or shows them as code."""
    if not (tags := closing_tags_outside_json(text)):
        return []
    before, after = text[: tags[0].start()].lstrip(), text[tags[0].end() :]
    if MARKER.search(text, 0, tags[-1].start()):  # A drafted call must never run.
        return tags
    is_code = before.count("```") % 2 == after.count("```") % 2 == 1
    is_explained = (opening := OPENING_TAG.search(before)) and opening.start() > 0
    return [] if is_code or is_explained else tags[:1]


native_codec = NativeCodec
