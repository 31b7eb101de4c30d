"""Turns to a second model while the first is failing."""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace

from perdure.kernel import Delta, ModelRequest, ModelResponse, ProviderError
from perdure.providers.base import Provider
from perdure.providers.vendors import CodecName


class WithFallback:
    """A provider that calls `fallback` for `rest_s` after `primary` was down, overloaded or out of quota.

    A bad key, name or request is reported instead. One attempt never mixes two models: if `primary` has
    already streamed, the attempt fails with an error that `retry` retries. `ModelResponse.model` names
    the model that answered.
    """

    def __init__(self, primary: Provider, fallback: Provider, *, rest_s: float = 60.0) -> None:
        self.id = primary.id
        # Both get the same encoded request, and any model can take a text codec.
        self.codec: CodecName = fallback.codec if primary.codec == "native" else primary.codec
        self.primary = primary
        self.fallback = fallback
        self._rest_s = rest_s
        self._rests_until = 0.0
        self._primary_failure = ProviderError("")

    @property
    def context_window(self) -> int | None:
        return min(filter(None, (self.primary.context_window, self.fallback.context_window)), default=None)

    async def prepare(self) -> None:
        if not self._is_resting:
            try:
                return await self.primary.prepare()
            except ProviderError as error:
                self._rest_or_raise(error)
        try:
            await self.fallback.prepare()
        except ProviderError as error:
            raise self._both_failed(error) from error

    async def aclose(self) -> None:
        try:
            await self.primary.aclose()
        finally:
            await self.fallback.aclose()

    async def stream(self, request: ModelRequest) -> AsyncIterator[Delta | ModelResponse]:
        if not self._is_resting:
            has_streamed = False
            try:
                async with contextlib.aclosing(_attributed(self.primary, request)) as items:
                    async for item in items:
                        has_streamed = True
                        yield item
                return
            except ProviderError as error:
                self._rest_or_raise(error)
                if has_streamed:
                    raise ProviderError(f"{error} Turning to {self.fallback.id}.", 503) from error
        try:
            async with contextlib.aclosing(_attributed(self.fallback, request)) as items:
                async for item in items:
                    yield item
        except ProviderError as error:
            raise self._both_failed(error) from error

    @property
    def _is_resting(self) -> bool:
        return time.monotonic() < self._rests_until

    def _rest_or_raise(self, error: ProviderError) -> None:
        if not _is_providers_fault(error):
            raise error
        self._rests_until = time.monotonic() + self._rest_s
        self._primary_failure = _reworded(error, str(error))

    def _both_failed(self, error: ProviderError) -> ProviderError:
        message = f"{self._primary_failure} Its fallback failed too: {error}"
        if error.fault == "overflow" or error.status in (400, 422):  # A repaired request may yet suit it.
            return _reworded(error, message)
        self._rests_until = 0.0
        # Trying again is worth it if either of the two may recover.
        may_recover = _is_providers_fault(error) and error.fault != "quota"
        return _reworded(error if may_recover else self._primary_failure, message)


with_fallback = WithFallback


def _reworded(error: ProviderError, message: str) -> ProviderError:
    reworded = ProviderError(message)
    vars(reworded).update(vars(error))
    return reworded


def _is_providers_fault(error: ProviderError) -> bool:
    if error.fault != "response":
        return error.fault != "overflow"
    return error.status is not None and (error.status in (408, 429) or error.status >= 500)


async def _attributed(
    provider: Provider, request: ModelRequest
) -> AsyncGenerator[Delta | ModelResponse, None]:
    items = provider.stream(request)
    try:
        async for item in items:
            yield replace(item, model=item.model or provider.id) if isinstance(item, ModelResponse) else item
    finally:
        if isinstance(items, AsyncGenerator):
            await items.aclose()
