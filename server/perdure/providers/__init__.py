"""Model providers. `make_provider` makes one from a name such as `openai:gpt-6.2-sol`."""

from perdure.providers.base import Provider
from perdure.providers.catalog import make_provider
from perdure.providers.fallback import with_fallback
from perdure.providers.vendors import CodecName

__all__ = ["CodecName", "Provider", "make_provider", "with_fallback"]
