"""Whether a model could be called, found out without paying for a call or downloading anything."""

from typing import NamedTuple

from perdure.kernel import ModelProvider, ProviderError
from perdure.machine import SetupError
from perdure.providers.base import SdkProvider
from perdure.providers.fallback import WithFallback
from perdure.providers.presets import LocalProvider


class Probe(NamedTuple):
    """One that is not `ready` may still work: only a call would tell."""

    ready: bool
    words: str


def parts_of(model: ModelProvider) -> list[ModelProvider]:
    """A model and its fallbacks."""
    if isinstance(model, WithFallback):
        return [*parts_of(model.primary), *parts_of(model.fallback)]
    return [model]


async def probe(model: ModelProvider) -> Probe | None:
    """Raise `ProviderError` if a call would fail. Return `None` for a provider that is not one of ours."""
    if isinstance(model, LocalProvider):
        return _probe_local(model)
    return await _probe_server(model) if isinstance(model, SdkProvider) else None


def _probe_local(model: LocalProvider) -> Probe:
    from perdure.providers.local.files import weights_at_hand

    try:
        if weights := weights_at_hand(model.model_name):
            return Probe(True, f"{model.id} has its weights in {weights}.")
    except SetupError as error:
        raise ProviderError(str(error)) from error
    return Probe(False, f"{model.id} is not on this machine yet. Its first call downloads it.")


async def _probe_server(model: SdkProvider) -> Probe:
    endpoint, name = model.endpoint, model.model_name
    if (listed := await model.list_models()) is None:
        return Probe(False, endpoint.line("answers, but gives no list of models", "Try it with a run."))
    # The list may have the name with a date or a tag after it.
    listed = [id.removeprefix("models/") for id in listed]
    if any(id == name or id.startswith((f"{name}:", f"{name}-20")) for id in listed):
        return Probe(True, endpoint.line("answers"))
    return Probe(False, endpoint.line("answers, but does not list that model", endpoint.unknown_model_remedy))
