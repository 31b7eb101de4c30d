"""Masking secrets in result files, also where JSON text or a file's bytes would hide them."""

import json
from dataclasses import replace
from typing import Any

from perdure.kernel import StoredEvent, WorkspaceChanged, default_redactor
from perdure.kernel.internal import dump_json


def masked(value: Any) -> Any:
    """A copy of a JSON value with its secrets masked."""
    return default_redactor(_masked_json_texts(value))


def with_masked_files(event: StoredEvent) -> StoredEvent:
    """Files are written out as base64, where `masked` would not find a secret."""
    if not isinstance(event, WorkspaceChanged):
        return event
    changes = [replace(change, content=_masked_bytes(change.content)) for change in event.changes]
    return replace(event, changes=tuple(changes))


def _masked_bytes(content: bytes) -> bytes:
    text: str = masked(content.decode(errors="surrogateescape"))
    return text.encode(errors="surrogateescape")


def _masked_json_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _masked_json_texts(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked_json_texts(item) for item in value]
    if not (isinstance(value, str) and value.lstrip().startswith(("{", "["))):
        return value
    try:
        parsed = json.loads(value)
        hidden = masked(parsed)
        return value if hidden == parsed else dump_json(hidden)
    except (ValueError, RecursionError):
        return value
