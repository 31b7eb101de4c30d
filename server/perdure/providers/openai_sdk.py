"""The client that Chat Completions and Responses share."""

from types import ModuleType
from typing import Any

from perdure.kernel.messages import Usage
from perdure.kernel.model import ModelRequest
from perdure.providers.base import NO_KEY, Json, SdkProvider


class OpenAiSdkProvider(SdkProvider):
    """A provider on the `openai` package."""

    models_path = "/models"
    default_base_url = "https://api.openai.com/v1"
    key_variable = "OPENAI_API_KEY"
    base_url_variable = "OPENAI_BASE_URL"
    vendor = "openai"

    def _connect(self) -> tuple[ModuleType, Any]:
        import openai

        client = openai.AsyncOpenAI(
            api_key=NO_KEY,
            base_url=self.endpoint.base_url,
            max_retries=0,
            http_client=openai.DefaultAioHttpClient(),
        )
        if not self.vendor:
            # The SDK takes these from OPENAI_* variables, which are not meant for this server.
            client.organization = client.project = None
            client._custom_headers = {}
        return openai, client

    def _output_format(self, request: ModelRequest) -> Json | None:
        schema = request.response_schema
        # OpenAI itself takes only an object at the root, and enforces only a subset of JSON Schema.
        if schema is None or (self.vendor and self._is_default_endpoint and schema.get("type") != "object"):
            return None
        return {"name": "reply", "schema": dict(schema), "strict": False}


def read_usage(input_tokens: int | None, output_tokens: int | None, input_details: Json | None) -> Usage:
    """Both APIs count cached tokens as part of the input."""
    details = input_details or {}
    return Usage(
        int(input_tokens or 0),
        int(output_tokens or 0),
        int(details.get("cached_tokens") or 0),
        int(details.get("cache_write_tokens") or 0),
    )
