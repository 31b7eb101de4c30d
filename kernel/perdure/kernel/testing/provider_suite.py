"""The contract of a `ModelProvider`, as cases that any test runner can call.

    @pytest.mark.parametrize("case", provider_conformance)
    def test_my_provider(case):
        case(make_my_provider)  # In an async test: await case.run(make_my_provider)

The factory gets a `ProviderScript`, sets up a back end that follows it, and returns the provider, an
awaitable of it, or an async context manager that yields it.
"""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from perdure.kernel.events import TextDelta, ThinkingDelta
from perdure.kernel.interfaces.strategies import ModelProvider
from perdure.kernel.testing.cases import Case, expect, opened
from perdure.kernel.types.errors import ProviderError
from perdure.kernel.types.messages import Message, ToolCall, Usage
from perdure.kernel.types.model import ModelRequest, ModelResponse, ToolSpec

_CASE_TIMEOUT_S = 20.0
_CANCEL_TIMEOUT_S = 2.0
_SOME_USAGE = Usage(input_tokens=10, output_tokens=5)
_REQUEST = ModelRequest(
    (Message.user("What is the weather in Oslo and in Lima?"),),
    system="Be brief.",
    tools=(ToolSpec("weather", "Look it up.", '{"type":"object","properties":{"city":{"type":"string"}}}'),),
)


@dataclass(frozen=True, slots=True)
class ProviderScript:
    """What the back end does with the one request that it will get.

    It streams each piece of `text` as a chunk, then the `calls`, and then by `ending`:

    - `stop`: ends as usual, and reports `usage`, whose input count includes the cached tokens.
    - `length`: the same, but says that it ran into its limit on output.
    - `hang`: keeps the stream open and sends no more.
    - `close`: closes the stream without its final event.
    - `error`: reports an error inside the stream, of the kind that `status` stands for.
    - `refuse`: streams nothing, and refuses the request with `status`.
    """

    text: tuple[str, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    usage: Usage = _SOME_USAGE
    ending: Literal["stop", "length", "hang", "close", "error", "refuse"] = "stop"
    status: int = 500


ProviderFactory: TypeAlias = Callable[
    [ProviderScript],
    ModelProvider | Awaitable[ModelProvider] | contextlib.AbstractAsyncContextManager[ModelProvider],
]
_Check: TypeAlias = Callable[[ModelProvider, ProviderScript], Awaitable[None]]


class ProviderCase(Case[ProviderFactory]):
    """One rule of the contract. It raises `AssertionError` if the provider breaks it."""

    def __init__(self, script: ProviderScript, check: _Check) -> None:
        super().__init__(check)
        self.script = script

    async def run(self, factory: ProviderFactory) -> None:
        async with opened(factory(self.script)) as provider:
            if prepare := getattr(provider, "prepare", None):
                await prepare()
            try:
                async with asyncio.timeout(_CASE_TIMEOUT_S):
                    await self._check(provider, self.script)
            except TimeoutError:
                raise AssertionError(f"the provider was still waiting after {_CASE_TIMEOUT_S:g} s") from None


provider_conformance: list[ProviderCase] = []
"""Every case that a `ModelProvider` must pass."""


def _case(script: ProviderScript) -> Callable[[_Check], None]:
    return lambda check: provider_conformance.append(ProviderCase(script, check))


async def _reply(provider: ModelProvider) -> tuple[str, ModelResponse]:
    """The text that was streamed, and the response."""
    items = [item async for item in provider.stream(_REQUEST)]
    if not items or not isinstance(response := items.pop(), ModelResponse):
        raise AssertionError("a stream must end in a ModelResponse")
    others = [item for item in items if not isinstance(item, TextDelta | ThinkingDelta)]
    expect(others, [], "what came before the response, other than deltas")
    return "".join(item.text for item in items if isinstance(item, TextDelta)), response


async def _failure(provider: ModelProvider) -> ProviderError:
    try:
        async for item in provider.stream(_REQUEST):
            if isinstance(item, ModelResponse):
                break
    except ProviderError as error:
        return error
    except Exception as error:
        raise AssertionError(f"a failure must be a ProviderError, not {error!r}") from error
    raise AssertionError("a failed call must raise ProviderError, and give no response")


@_case(ProviderScript(("Cold.",)))
async def _ends_in_exactly_one_response(provider: ModelProvider, script: ProviderScript) -> None:
    _, response = await _reply(provider)
    expect((response.message.role, response.message.text), ("assistant", "Cold."), "the message")
    expect(response.finish_reason, "stop", "the finish reason")
    expect(bool(provider.id), True, "whether the provider has an id")


@_case(ProviderScript(("One", " ", "twö\n\n", "三", " 🌧", ' "data: [DONE]"')))
async def _deltas_come_in_order_and_add_up_to_the_text(
    provider: ModelProvider, script: ProviderScript
) -> None:
    streamed, response = await _reply(provider)
    expect(streamed, "".join(script.text), "the deltas, joined")
    expect(response.message.text, streamed, "the message's text")


_CALLS = ToolCall("weather", '{"city":"Oslo"}'), ToolCall("weather", '{"city":"Lima"}')


@_case(ProviderScript(("Let me ", "look."), _CALLS))
async def _text_is_followed_by_its_tool_calls(provider: ModelProvider, script: ProviderScript) -> None:
    streamed, response = await _reply(provider)
    message = response.message
    expect((streamed, message.text), ("Let me look.", "Let me look."), "the text")
    expect([block.type for block in message.content[-2:]], ["tool_call"] * 2, "the last two blocks")
    calls = [(call.name, json.loads(call.arguments)) for call in message.tool_calls]
    expect(calls, [(call.name, call.input) for call in script.calls], "the calls")
    expect(response.finish_reason, "tool_calls", "the finish reason")


@_case(ProviderScript(("Cold.",), usage=Usage(input_tokens=120, output_tokens=7, cache_read_tokens=100)))
async def _usage_counts_cached_tokens_as_input(provider: ModelProvider, script: ProviderScript) -> None:
    _, response = await _reply(provider)
    expect(replace(response.usage, cost_usd=None), script.usage, "the usage")


@_case(ProviderScript(("It is",), ending="length"))
async def _a_reply_that_was_cut_off_says_so(provider: ModelProvider, script: ProviderScript) -> None:
    _, response = await _reply(provider)
    expect(response.finish_reason, "length", "the finish reason")


@_case(ProviderScript(("It is",), ending="hang"))
async def _streams_as_it_goes_and_stops_when_cancelled(
    provider: ModelProvider, script: ProviderScript
) -> None:
    has_streamed = asyncio.Event()

    async def read() -> None:
        async for _ in provider.stream(_REQUEST):
            has_streamed.set()

    reading = asyncio.create_task(read())
    reading.add_done_callback(lambda _: has_streamed.set())
    try:
        await has_streamed.wait()
    finally:
        reading.cancel()
    await asyncio.wait([reading], timeout=_CANCEL_TIMEOUT_S)
    if not reading.done():
        reading.cancel()
        raise AssertionError(f"the stream still ran {_CANCEL_TIMEOUT_S:g} s after it was cancelled")
    if not reading.cancelled():
        raise AssertionError("CancelledError must pass through the stream") from reading.exception()


@_case(ProviderScript(ending="refuse", status=503))
async def _a_refused_request_fails_with_its_status(provider: ModelProvider, script: ProviderScript) -> None:
    expect((await _failure(provider)).status, script.status, "the status")


@_case(ProviderScript(("It ", "is"), ending="error", status=429))
async def _an_error_in_the_stream_fails_with_its_status(
    provider: ModelProvider, script: ProviderScript
) -> None:
    expect((await _failure(provider)).status, script.status, "the status")


@_case(ProviderScript(("It ", "is"), ending="close"))
async def _a_stream_that_ends_early_is_a_connection_fault(
    provider: ModelProvider, script: ProviderScript
) -> None:
    expect((await _failure(provider)).fault, "connection", "the fault")
