"""The ways in which tool calls are put to a model and read from its replies."""

from perdure.kernel.codecs.lenient import extract_json
from perdure.kernel.codecs.native import native_codec

__all__ = ["extract_json", "native_codec"]
