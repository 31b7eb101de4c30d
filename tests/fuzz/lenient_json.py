"""What must hold for the lenient JSON reader, whatever the text."""

import json
import zlib

from perdure.kernel.codecs.lenient import extract_json
from perdure.kernel.types.errors import CodecError
from perdure.kernel.types.text import JSON_DEPTH_MAX, clean_text

TOKENS = [
    *('{"a":', '{"b":1}', "{'c':2}", "[3]", "[[[[[[[[", "]]]]]]]]", '","', '":"', '"}', "```json\n", "\n```"),
    *("true", "null", "None", "NaN", "-0", "1e999", "1.5E-3", "\\u00e9", "\\ud83d", "\\ude00", '\\"', "\\\\"),
    *("<think>", "</think>", "[THINK]", "[/THINK]", "é", "😀", "\u2028", "\ufeff", "٣"),
]
SEEDS = [
    "</think>[]",
    '{"a": [1, -2.5e3, true, null], "b": {"c": "d\\n\\u00e9\\ud83d\\ude00"}}',
    "Here it is:\n```json\n{a: 'b', c: [True, None,],}\n```",
    '<think>Perhaps {"a": 1}.</think>[{"a": "</think>"}]',
    '"text"',
    "See [1] and {this}.",
]
_REFUSED = object()


def check(text):
    value = _read(text)
    if value is not _REFUSED:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()  # The log can hold it.
    for document in (text, json.dumps(text), json.dumps({"a": text}), json.dumps([text], ensure_ascii=False)):
        if (expected := _read_strictly(document)) is _REFUSED:
            continue
        assert repr(_read(document)) == repr(expected), f"{document!r} is not read as json.loads reads it"
        if isinstance(expected, dict | list):
            for part in cut_short(document.strip()):
                assert _read(part) is _REFUSED, f"{part!r} is cut off, and gave a value"


def cut_short(text):
    """Some of its beginnings: two that end near its end, and one that its content picks."""
    ends = {len(text) - 1, len(text) - 2, zlib.crc32(text.encode()) % len(text)}
    return [text[:end] for end in sorted(ends) if end > 0]


def _read(text):
    try:
        return extract_json(text)
    except CodecError:
        return _REFUSED


def _read_strictly(text):
    """As `json.loads` does, less what we refuse on purpose: a key twice, infinity and great depth."""

    def once_each(pairs):
        if len({clean_text(key) for key, _ in pairs}) < len(pairs):
            raise ValueError
        return dict(pairs)

    if text.count("[") + text.count("{") > JSON_DEPTH_MAX:
        return _REFUSED
    try:
        value = json.loads(text, object_pairs_hook=once_each)
        return json.loads(clean_text(json.dumps(value, allow_nan=False, ensure_ascii=False)))
    except ValueError:
        return _REFUSED
