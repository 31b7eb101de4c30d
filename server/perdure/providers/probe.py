"""Whether a model could be called, found out without paying for a call or downloading anything."""

import asyncio
from typing import NamedTuple

from perdure.kernel.errors import ProviderError
from perdure.kernel.strategies import ModelProvider
from perdure.machine import SetupError
from perdure.providers.base import SdkProvider
from perdure.providers.fallback import _WithFallback
from perdure.providers.presets import LocalProvider

_TIMEOUT_S = 10.0


class Probe(NamedTuple):
    """One that is not `ready` may still work: only a call would tell."""

    ready: bool
    words: str


def parts_of(model: ModelProvider) -> list[ModelProvider]:
    """A model and its fallbacks."""
    if isinstance(model, _WithFallback):
        return [*parts_of(model._primary), *parts_of(model._fallback)]
    return [model]


async def probe(model: ModelProvider) -> Probe | None:
    """Raise `ProviderError` if a call would fail. Return `None` for a provider that is not one of ours."""
    if isinstance(model, LocalProvider):
        return _probe_local(model)
    return await _probe_server(model) if isinstance(model, SdkProvider) else None


def _probe_local(model: LocalProvider) -> Probe:
    from perdure.providers.local.files import weights_at_hand

    try:
        if weights := weights_at_hand(model._settings.model or None):
            return Probe(True, f"{model.id} has its weights in {weights}.")
    except SetupError as error:
        raise ProviderError(str(error)) from error
    return Probe(False, f"{model.id} is not on this machine yet. Its first call downloads it.")


async def _probe_server(model: SdkProvider) -> Probe:
    """Asks for the list of models, which is free and takes the same key as a call."""
    await model._open()
    endpoint, name = model._endpoint, model._settings.model
    path = "/v1/models?limit=1000" if model.path.startswith("/v1/") else "/models"
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            page = await model._client.get(path, cast_to=object, options={"headers": model._headers()})
    except TimeoutError:
        raise endpoint.broken(f"did not answer in {_TIMEOUT_S:g} s", endpoint.unreachable_remedy) from None
    except Exception as error:
        if getattr(error, "status_code", 0) not in (403, 404, 405):  # A key may be good for calls alone.
            raise model._explain(error) from None
        page = None
    entries = page.get("data") if isinstance(page, dict) else None
    if not isinstance(entries, list):
        return Probe(False, endpoint._line("answers, but gives no list of models", "Try it with a run."))
    listed = [str(entry.get("id")) for entry in entries if isinstance(entry, dict)]
    # The list may have the name with a date or a tag after it.
    if any(id == name or id.startswith((f"{name}:", f"{name}-20")) for id in listed):
        return Probe(True, endpoint._line("answers", ""))
    return Probe(
        False, endpoint._line("answers, but does not list that model", endpoint.unknown_model_remedy)
    )
