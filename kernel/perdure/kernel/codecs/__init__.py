"""The ways in which tool calls are put to a model and read from its replies."""

from perdure.kernel.codecs.json_protocol import json_codec
from perdure.kernel.codecs.lenient import extract_json
from perdure.kernel.codecs.native import native_codec
from perdure.kernel.codecs.react import react_codec

__all__ = ["extract_json", "json_codec", "native_codec", "react_codec"]
