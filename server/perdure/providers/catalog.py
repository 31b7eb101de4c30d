"""Makes a provider from a model's name."""

import asyncio
import difflib
from collections.abc import Mapping
from typing import Any

from perdure.providers import presets, vendors
from perdure.providers.anthropic_messages import AnthropicProvider
from perdure.providers.base import Provider, SdkProvider
from perdure.providers.openai_sdk import OpenAiProvider
from perdure.providers.settings import Settings, require_positive

_PROVIDERS: dict[str, tuple[type[SdkProvider], vendors.Vendor]] = {
    "openai": (OpenAiProvider, vendors.OPENAI),
    "openai-responses": (OpenAiProvider, vendors.OPENAI),
    "anthropic": (AnthropicProvider, vendors.ANTHROPIC),
    "azure": (OpenAiProvider, vendors.AZURE),
    "bedrock": (OpenAiProvider, vendors.BEDROCK),
    "gemini": (OpenAiProvider, vendors.GEMINI),
    "openrouter": (OpenAiProvider, vendors.OPENROUTER),
    "ollama": (presets.OllamaProvider, vendors.OLLAMA),
    "vllm": (presets.VllmProvider, vendors.VLLM),
    "lmstudio": (presets.LmStudioProvider, vendors.LM_STUDIO),
    "llamacpp": (presets.LlamaCppProvider, vendors.LLAMA_CPP),
    "local": (presets.LocalProvider, vendors.LOCAL),
}
_LIKELY_PREFIXES = {"gpt": "openai", "claude": "anthropic", "gemini-": "gemini"}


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
    top_p: float | None = None,
    seed: int | None = None,
    tool_choice: str | None = None,
    headers: Mapping[str, str] | None = None,
    extra_body: Mapping[str, Any] | None = None,
    takes_pdfs: bool | None = None,
) -> Provider:
    """Make the provider for `model`, which is `PROVIDER:MODEL` or `local`.

    Nothing is imported, fetched or contacted until its `prepare`. Calls beyond `max_concurrent` wait
    their turn; give several providers one semaphore and they share the limit. A bad name or setting
    raises `ValueError`.
    """
    prefix, name = _split(model)
    if isinstance(max_concurrent, int):
        require_positive("max_concurrent", max_concurrent)
    settings = Settings(
        prefix=prefix,
        model=name,
        base_url=base_url,
        api_key=api_key,
        context_window=context_window,
        max_output_tokens=max_output_tokens,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        tool_choice=tool_choice,
        thinking_tokens=thinking_tokens,
        reasoning_effort=reasoning_effort,
        idle_timeout_s=idle_timeout_s,
        headers=dict(headers or {}),
        extra_body=dict(extra_body or {}),
        takes_pdfs=takes_pdfs,
        slots=max_concurrent,
    )
    if prefix == "bedrock" and "anthropic." in name:  # Bedrock serves Claude through Anthropic's own API.
        return AnthropicProvider(settings, vendors.BEDROCK_CLAUDE)
    provider, vendor = _PROVIDERS[prefix]
    return provider(settings, vendor)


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
