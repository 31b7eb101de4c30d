"""Makes a provider from a model's name."""

import asyncio
import difflib
import math
from urllib.parse import urlsplit

from perdure.providers.anthropic_messages import AnthropicProvider
from perdure.providers.base import Provider, SdkProvider, Settings
from perdure.providers.chat_completions import ChatCompletionsProvider
from perdure.providers.presets import (
    LlamaCppProvider,
    LmStudioProvider,
    LocalProvider,
    OllamaProvider,
    VllmProvider,
)
from perdure.providers.responses import ResponsesProvider

_PROVIDERS: dict[str, type[SdkProvider]] = {
    "openai": ChatCompletionsProvider,
    "openai-responses": ResponsesProvider,
    "anthropic": AnthropicProvider,
    "ollama": OllamaProvider,
    "vllm": VllmProvider,
    "lmstudio": LmStudioProvider,
    "llamacpp": LlamaCppProvider,
    "local": LocalProvider,
}
_LIKELY_PREFIXES = {"gpt": "openai", "claude": "anthropic"}
_THINKING_TOKENS_MIN = 1024


def make_provider(
    model: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    context_window: int | None = None,
    max_output_tokens: int | None = None,
    temperature: float | None = None,
    thinking_tokens: int | None = None,
    reasoning_effort: str | None = None,
    idle_timeout_s: float | None = None,
    max_concurrent: int | asyncio.Semaphore | None = None,
) -> Provider:
    """Make the provider for `model`, which is `PROVIDER:MODEL` or `local`.

    Nothing is imported, fetched or contacted until its `prepare`. Calls beyond `max_concurrent` wait
    their turn; give several providers one semaphore and they share the limit. A bad name or setting
    raises `ValueError`.
    """
    prefix, name = _split(model)
    _require_positive(
        context_window=context_window,
        max_output_tokens=max_output_tokens,
        idle_timeout_s=idle_timeout_s,
        max_concurrent=max_concurrent if isinstance(max_concurrent, int) else None,
    )
    if temperature is not None and not 0 <= temperature <= 2:
        raise ValueError(f"temperature must be from 0 to 2, not {temperature}")
    if thinking_tokens is not None and prefix != "anthropic":
        raise ValueError(f"thinking_tokens is for anthropic: models. Give {model} a reasoning_effort")
    if thinking_tokens is not None and thinking_tokens < _THINKING_TOKENS_MIN:
        raise ValueError(f"thinking_tokens must be at least {_THINKING_TOKENS_MIN}, not {thinking_tokens}")
    settings = Settings(
        prefix,
        name,
        base_url=None if base_url is None else _checked_url(base_url, prefix),
        api_key=api_key,
        context_window=context_window,
        max_output_tokens=max_output_tokens,
        temperature=temperature,
        thinking_tokens=thinking_tokens,
        reasoning_effort=reasoning_effort,
        idle_timeout_s=idle_timeout_s,
        slots=asyncio.Semaphore(max_concurrent) if isinstance(max_concurrent, int) else max_concurrent,
    )
    return _PROVIDERS[prefix](settings)


def _split(model: str) -> tuple[str, str]:
    prefix, _, name = map(str.strip, model.partition(":"))
    if prefix not in _PROVIDERS:
        guess = _nearest_spelling(model)
        choices = ", ".join(f"{choice}:MODEL" for choice in _PROVIDERS if choice != "local")
        hint = f" Did you mean {guess!r}?" if guess else ""
        raise ValueError(
            f"unknown model {model!r}.{hint} The choices are {choices}, local and local:FILE_OR_REPO"
        )
    if not name and prefix != "local":
        raise ValueError(f"{model!r} names no model. Write {prefix}:MODEL")
    return prefix, name


def _nearest_spelling(model: str) -> str | None:
    for start, prefix in _LIKELY_PREFIXES.items():
        if model.lower().startswith(start):
            return f"{prefix}:{model}"
    written, _, name = model.partition(":" if ":" in model else "/")
    for prefix in difflib.get_close_matches(written.lower(), _PROVIDERS, n=1):
        return f"{prefix}:{name}" if name else prefix
    return None


def _require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be more than 0, not {value}")


def _checked_url(base_url: str, prefix: str) -> str:
    if prefix == "local":
        raise ValueError(
            "the local model takes no base_url. For a llama.cpp server of your own, use llamacpp:MODEL"
        )
    try:
        url = urlsplit(base_url.strip())
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not base_url.strip().isprintable():
        raise ValueError("base_url must be an http or https URL, such as http://127.0.0.1:8080/v1")
    # These servers print their address without the /v1 that their API lives under.
    if not _PROVIDERS[prefix].vendor and not url.path.strip("/"):
        return url._replace(path="/v1").geturl()
    return url.geturl()
