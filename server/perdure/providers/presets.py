"""Chat Completions servers that people run themselves. Each is asked for its context window."""

import re
from dataclasses import replace
from urllib.parse import quote

from perdure.kernel import ProviderError
from perdure.machine import SetupError
from perdure.providers.address import parse_address
from perdure.providers.base import Window
from perdure.providers.openai_sdk import OpenAiProvider
from perdure.providers.replies import Json
from perdure.providers.settings import Settings
from perdure.providers.vendors import Vendor

_OLLAMA_SMALLEST_DEFAULT_WINDOW = 2048
_LM_STUDIO_DEFAULT_WINDOW = 4096
_LOCAL_OUTPUT_TOKENS = 1024


class OllamaProvider(OpenAiProvider):
    """`ollama:MODEL`.

    Ollama drops the start of a prompt that is too long, in silence, and this API cannot set its window.
    That window is often far below the model's own, and is known only once the model is loaded.
    """

    async def _learn_window(self) -> Window:
        model = self.model_name
        # With no prompt this only loads the model, with the window that our requests will get.
        await self._look_up("/api/generate", {"model": model, "stream": False}, self._idle_timeout_s)
        names = {model.lower(), f"{model.lower()}:latest"}
        for running in (await self._look_up("/api/ps")).get("models") or ():
            if str(running.get("name")).lower() in names and running.get("context_length"):
                return Window(running["context_length"])
        shown = await self._look_up("/api/show", {"model": model})
        if setting := re.search(r"^num_ctx\s+(\d+)", shown.get("parameters") or "", re.MULTILINE):
            return Window(int(setting[1]))
        if model.endswith(("-cloud", ":cloud")):  # These run with their whole window.
            facts = shown.get("model_info") or {}
            return Window(next((facts[name] for name in facts if name.endswith(".context_length")), None))
        return Window(guess=_OLLAMA_SMALLEST_DEFAULT_WINDOW)


class VllmProvider(OpenAiProvider):
    """`vllm:MODEL`."""

    async def _learn_window(self) -> Window:
        return Window(_entry(await self._look_up("/v1/models"), self.model_name).get("max_model_len"))


class LmStudioProvider(OpenAiProvider):
    """`lmstudio:MODEL`."""

    async def _learn_window(self) -> Window:
        entry = _entry(await self._look_up("/api/v0/models"), self.model_name)
        # A model that is loaded on demand gets the default window, not its largest.
        return Window(entry.get("loaded_context_length"), guess=_LM_STUDIO_DEFAULT_WINDOW)


class LlamaCppProvider(OpenAiProvider):
    """`llamacpp:MODEL`."""

    async def _learn_window(self) -> Window:
        properties = await self._look_up(f"/props?model={quote(self.model_name, safe='')}")
        return Window((properties.get("default_generation_settings") or {}).get("n_ctx"))


class LocalProvider(OpenAiProvider):
    """`local` or `local:FILE_OR_REPO`: a llama.cpp server of our own, which `prepare` starts."""

    def __init__(self, settings: Settings, vendor: Vendor) -> None:
        from perdure.providers.local.server import LocalServer

        if settings.base_url is not None:
            raise ValueError(
                "the local model takes no base_url. For a llama.cpp server of your own, use llamacpp:MODEL"
            )
        super().__init__(
            replace(
                settings,
                temperature=settings.temperature or 0.0,
                # A small model can repeat itself until its window is full, which takes it many minutes.
                max_output_tokens=settings.max_output_tokens or _LOCAL_OUTPUT_TOKENS,
            ),
            vendor,
        )
        self._server = LocalServer(settings.model or None)
        self.context_window = self.context_window or self._server.context_window

    async def _open(self) -> None:
        try:
            base_url = await self._server.start()
        except SetupError as error:
            raise ProviderError(str(error)) from error
        async with self._semaphore("moving"):
            if base_url != self.endpoint.base_url:
                await super().aclose()
                self._address = parse_address(base_url, self._vendor)
                self.endpoint = replace(self.endpoint, base_url=base_url, key=self._server.api_key)
            await super()._open()

    async def aclose(self) -> None:
        await super().aclose()
        await self._server.stop()

    async def _learn_window(self) -> Window:
        return Window(self._server.context_window)


def _entry(page: Json, model: str) -> Json:
    """A model's entry in a list of models."""
    return next((entry for entry in page.get("data") or () if entry.get("id") == model), {})
