"""A model that follows a script, for tests and examples."""

import inspect
import re
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from perdure.kernel.events import Delta, TextDelta, ThinkingDelta
from perdure.kernel.types.errors import ProviderError
from perdure.kernel.types.messages import ContentBlock, Message, TextBlock, ThinkingBlock, ToolCall, Usage
from perdure.kernel.types.model import ModelRequest, ModelResponse
from perdure.kernel.types.text import dump_json
from perdure.kernel.types.tokens import estimate_tokens

Reply: TypeAlias = (
    str | ContentBlock | Sequence[str | ContentBlock | Exception] | Message | ModelResponse | Exception
)
Script: TypeAlias = Callable[[ModelRequest], Reply | Awaitable[Reply]]

_WORDS = re.compile(r"\s*\S+\s*|\s+")
_REQUESTS_KEPT = 10_000


class FakeProvider:
    """A `ModelProvider` that gives `replies` in order, or asks a function of the request for each.

    A reply is text, a block such as `tool_call(...)`, a list of those, a whole message or response, or an
    exception to raise; in a list, it is raised after the text before it has streamed. Text streams word
    by word, usage is estimated, and `requests` holds what the model was sent.
    """

    def __init__(
        self,
        replies: Sequence[object] | Script,  # To a type checker, a mixed list in a variable holds objects.
        *,
        id: str = "fake:model",
        context_window: int | None = None,
    ) -> None:
        self.id = id
        self.context_window = context_window
        self.requests: list[ModelRequest] = []
        self._script = replies if callable(replies) else None
        self._replies: deque[Any] = deque(
            () if callable(replies) else [replies] if isinstance(replies, str) else replies
        )

    def add(self, *replies: object) -> None:
        """Give these after the replies that are left."""
        self._replies.extend(replies)

    async def stream(self, request: ModelRequest) -> AsyncIterator[Delta | ModelResponse]:
        self.requests.append(request)
        del self.requests[:-_REQUESTS_KEPT]
        reply = await self._next_reply(request)
        message = reply.message if isinstance(reply, ModelResponse) else reply
        parts = message.content if isinstance(message, Message) else message
        blocks: list[ContentBlock] = []
        for part in parts if isinstance(parts, list | tuple) else [parts]:
            if isinstance(part, Exception):
                raise part
            if not isinstance(part, str | ContentBlock):
                raise TypeError(f"a scripted reply is text, a block or an exception, not {part!r}")
            blocks.append(block := TextBlock(part) if isinstance(part, str) else part)
            if isinstance(block, TextBlock | ThinkingBlock):
                for word in _WORDS.findall(block.text):
                    yield TextDelta(word) if isinstance(block, TextBlock) else ThinkingDelta(word)
        yield (
            reply
            if isinstance(reply, ModelResponse)
            else _response(request, Message("assistant", tuple(blocks)))
        )

    async def _next_reply(self, request: ModelRequest) -> Reply:
        if self._script is None and not self._replies:
            raise ProviderError(f"{self.id} has no reply left for request {len(self.requests)}")
        step = self._script or self._replies.popleft()
        reply = step(request) if callable(step) else step
        return await reply if inspect.isawaitable(reply) else reply


fake_provider = FakeProvider


def tool_call(name: str, /, **input: Any) -> ToolCall:
    """Make a call of tool `name`, for a scripted reply or to try a policy on."""
    return ToolCall(name, dump_json(input))


def _response(request: ModelRequest, message: Message) -> ModelResponse:
    fixed = request.system + "".join(tool.name + tool.description + tool.parameters for tool in request.tools)
    usage = Usage(estimate_tokens(request.messages) + estimate_tokens(fixed), estimate_tokens(message))
    return ModelResponse(message, usage, "tool_calls" if message.tool_calls else "stop")
