"""Reading a provider's stream."""

from collections.abc import Callable
from typing import TypeAlias

from perdure.kernel.errors import ProviderError
from perdure.kernel.events import Delta
from perdure.kernel.model import ModelRequest, ModelResponse
from perdure.kernel.strategies import ModelProvider

Sink: TypeAlias = Callable[[Delta], None]
"""Where a model call's deltas go."""


async def read_stream(model: ModelProvider, request: ModelRequest, sink: Sink | None = None) -> ModelResponse:
    """Call a model, passing its deltas to `sink`, and return its response."""
    response = None
    stream = model.stream(request)
    try:
        async for item in stream:
            if isinstance(item, ModelResponse):
                response = item
            elif sink:
                sink(item)
    finally:
        if close := getattr(stream, "aclose", None):
            await close()
    if response is None:
        raise ProviderError(f"{model.id} ended its stream without a response", fault="connection")
    return response
