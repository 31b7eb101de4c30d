"""Reading a provider's stream."""

from collections.abc import Callable
from types import CoroutineType
from typing import TypeAlias

from perdure.kernel.events import Delta
from perdure.kernel.interfaces.strategies import ModelProvider
from perdure.kernel.types.errors import ProviderError
from perdure.kernel.types.model import ModelRequest, ModelResponse

Sink: TypeAlias = Callable[[Delta], None]
"""Where a model call's deltas go."""


async def read_stream(model: ModelProvider, request: ModelRequest, sink: Sink | None = None) -> ModelResponse:
    """Call a model, passing its deltas to `sink`, and return its response."""
    response = None
    stream = model.stream(request)
    if isinstance(stream, CoroutineType):
        stream.close()
        raise TypeError(f"{model.id}: stream must yield its ModelResponse, not return it")
    try:
        async for item in stream:
            if isinstance(item, ModelResponse):
                response = item
            elif not isinstance(item, Delta):
                raise TypeError(
                    f"{model.id}: stream must yield deltas and a ModelResponse, not {item!r:.200}"
                )
            elif sink:
                sink(item)
    finally:
        if close := getattr(stream, "aclose", None):
            await close()
    if response is None:
        raise ProviderError(f"{model.id} ended its stream without a response", fault="connection")
    return response
