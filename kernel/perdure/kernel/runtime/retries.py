"""Retrying a model call that failed for a transient reason."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass

from perdure.kernel.interfaces.contexts import ModelCallContext
from perdure.kernel.interfaces.middleware import Middleware, NextModelCall
from perdure.kernel.types.errors import ProviderError
from perdure.kernel.types.model import ModelResponse

_TRANSIENT_CLIENT_ERRORS = frozenset({408, 409, 425, 429, 498, 499})
_PERMANENT_SERVER_ERRORS = frozenset({501, 505})  # Gateways make up their own 5xx, so any other may pass.
_RETRY_AFTER_MAX_S = 300.0


@dataclass(frozen=True)
class Retry(Middleware):
    """Middleware that repeats a model call after a connection fault or a status such as 429 or 503.

    It waits for the server's `Retry-After`, or else a random time up to a ceiling that doubles from
    `base_delay_s` to `max_delay_s`. It never retries an abort, an exhausted quota or a context overflow.
    A failed attempt's `model_call_end` carries the error, which tells viewers to drop its partial text.
    """

    retries: int = 2
    base_delay_s: float = 0.25
    max_delay_s: float = 8.0
    jitter: Callable[[], float] = random.random

    async def wrap_model_call(self, ctx: ModelCallContext, next: NextModelCall) -> ModelResponse:
        for attempt in range(self.retries):
            try:
                return await next()
            except ProviderError as error:
                if not is_transient(error) or (error.retry_after_s or 0) > _RETRY_AFTER_MAX_S:
                    raise
                ceiling_s = min(self.max_delay_s, self.base_delay_s * 2**attempt)
                await asyncio.sleep(max(error.retry_after_s or 0.0, self.jitter() * ceiling_s))
        return await next()


def is_transient(error: ProviderError) -> bool:
    """Whether the same request may succeed if it is sent again."""
    if error.fault in ("overflow", "quota"):
        return False
    if error.should_retry is not None:
        return error.should_retry
    if error.fault == "connection" or error.status in _TRANSIENT_CLIENT_ERRORS:
        return True
    return (error.status or 0) >= 500 and error.status not in _PERMANENT_SERVER_ERRORS


retry = Retry
