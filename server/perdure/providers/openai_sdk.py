"""The provider on the `openai` package, which speaks Chat Completions or Responses."""

from types import ModuleType
from typing import Any

from perdure.kernel import ModelRequest, ProviderError
from perdure.providers import chat_completions, chat_replies, responses
from perdure.providers.base import Exchange, SdkProvider
from perdure.providers.credentials import NO_KEY
from perdure.providers.settings import Settings
from perdure.providers.vendors import OPENAI, Vendor

_NO_SEED = "takes no seed, as it is called through the Responses API"


class OpenAiProvider(SdkProvider):
    """It uses Responses only if it is told to or the model needs that, as most servers lack it."""

    models_path = "/models"

    def __init__(self, settings: Settings, vendor: Vendor) -> None:
        super().__init__(settings, vendor)
        if settings.thinking_tokens is not None:
            raise ValueError(f"thinking_tokens is for Claude models. Give {self.id} a reasoning_effort")
        # An Azure deployment's own address has no Responses API.
        is_needed = self._quirks.needs_responses_api and "/deployments/" not in self.base_url
        is_asked_for = settings.prefix == "openai-responses" or self._address.call_path == responses.PATH
        self._uses_responses = is_needed or is_asked_for
        if self._uses_responses and settings.seed is not None:
            raise ValueError(f"{self.id} {_NO_SEED}")

    def _connect(self) -> tuple[ModuleType, Any]:
        import openai

        client = openai.AsyncOpenAI(
            api_key=NO_KEY, base_url=self.base_url, max_retries=0, http_client=openai.DefaultAioHttpClient()
        )
        if self._vendor.key_variable != OPENAI.key_variable:
            # The SDK takes these from OPENAI_* variables, which are not meant for this server.
            client.organization = client.project = None
            client._custom_headers = {}
        return openai, client

    def _exchange(self, request: ModelRequest) -> Exchange:
        if self._uses_responses:
            body = responses.request_body(request, self._settings, self._quirks, self.id)
            return Exchange(self._address.of(responses.PATH), body, responses.Reader(self.id))
        body = chat_completions.request_body(request, self._settings, self._quirks, self.id)
        may_reason = self._quirks.reasons_silently or bool(self._settings.reasoning_effort)
        return Exchange(
            self._address.of(chat_completions.PATH), body, chat_replies.Reader(self.id, may_reason)
        )

    def _changes_api_after(self, exchange: Exchange, error: ProviderError) -> bool:
        """A proxy or a deployment's name can hide that the model needs Responses, until it says so."""
        was_chat = isinstance(exchange.reader, chat_replies.Reader)  # Another call may have changed it since.
        if not was_chat or error.status not in (400, 404) or "v1/responses" not in str(error):
            return False
        if self._settings.seed is not None or "/deployments/" in self.base_url:
            return False
        self._uses_responses = True
        return True
