"""Model providers. `make_provider` makes one from a name such as `openai:gpt-5`."""

from perdure.providers.base import CodecName, Provider
from perdure.providers.catalog import make_provider
from perdure.providers.fallback import with_fallback

__all__ = ["CodecName", "Provider", "make_provider", "with_fallback"]
