"""The built-in local model: a GGUF file that llama.cpp serves on loopback."""

from perdure.providers.local.files import DEFAULT_MODEL, fetch
from perdure.providers.local.server import LocalServer

__all__ = ["DEFAULT_MODEL", "LocalServer", "fetch"]
