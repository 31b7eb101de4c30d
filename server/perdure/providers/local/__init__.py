"""The built-in local model: a GGUF file that llama.cpp serves on loopback."""

from perdure.providers.local.files import fetch

__all__ = ["fetch"]
