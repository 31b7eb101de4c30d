"""A conversation as an API's JSON. A running session converts and encodes its older messages only once."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from perdure import kernel
from perdure.kernel.internal import dump_json, provider_cache
from perdure.providers.conversation import OwnIds, sendable
from perdure.providers.replies import Json
from perdure.providers.vendors import Quirks

_CACHED_BYTES_MAX = 8_000_000  # For one model in one session. A million tokens of text take half of it.
_ALL_CACHED_BYTES_MAX = (
    256_000_000  # In one process. Beyond it, a session encodes its whole prompt each time.
)
_RECENT_TURNS = 2  # A request may mark these, as Anthropic's does for its own cache.

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode


@dataclass(frozen=True, slots=True)
class Format:
    """How an API writes messages. `convert` is given them in runs, which are cut only before a reply.

    `opening` goes first if the conversation would otherwise begin with a reply.
    """

    convert: Callable[[Iterable[kernel.Message], Quirks], Iterable[Json]]
    opening: kernel.Message | None = None


@dataclass(slots=True)
class History:
    """One request's items. The `older` ones are also in `encoded`, and must not be changed."""

    bytes_of_all: ClassVar[int] = 0  # Of `encoded`. The kernel drops a session's cache without telling us.

    quirks: Quirks
    older: list[Json] = field(default_factory=list)
    recent: list[Json] = field(default_factory=list)
    encoded: bytearray = field(default_factory=bytearray)
    older_messages: tuple[kernel.Message, ...] = ()
    own_ids: OwnIds = field(default_factory=OwnIds)

    @property
    def items(self) -> list[Json | bytearray]:
        """All of them, for `encode_body`."""
        return [self.encoded, *self.recent] if self.encoded else [*self.recent]

    def add_older(self, items: list[Json]) -> None:
        added = b"," * bool(self.encoded and items) + _encode(items)[1:-1]
        self.older += items
        self.encoded += added
        History.bytes_of_all += len(added)

    def __del__(self) -> None:
        History.bytes_of_all -= len(self.encoded)


def history_of(messages: Sequence[kernel.Message], form: Format, provider_id: str, quirks: Quirks) -> History:
    """The result is good until the next `await`, since the session's next request extends it."""
    if (cache := provider_cache.get()) is None:
        cache = {}
    key, messages = (provider_id, form), tuple(messages)
    history: History | None = cache.pop(key, None)  # So that one left half extended is never used.
    if not (history and history.quirks == quirks and _extend(history, messages, form, provider_id)):
        _extend(history := History(quirks), messages, form, provider_id)
    if len(history.encoded) <= _CACHED_BYTES_MAX and History.bytes_of_all <= _ALL_CACHED_BYTES_MAX:
        cache[key] = history
    return history


def encode_body(body: Json) -> bytes:
    """A request as JSON. In a field's list, a `bytearray` holds items that are JSON already."""
    parts: list[bytes | bytearray] = []
    for name, value in body.items():
        parts += b"," if parts else b"{", _encode(name), b":"
        if isinstance(value, list) and bytearray in map(type, value):
            for index, item in enumerate(value):
                parts += b"," if index else b"[", item if isinstance(item, bytearray) else _encode(item)
            parts.append(b"]")
        else:
            parts.append(_encode(value))
    return b"".join([*parts, b"}"])


def _extend(history: History, messages: tuple[kernel.Message, ...], form: Format, provider_id: str) -> bool:
    """Bring a history up to `messages`, unless they do not carry on from its older part."""
    known, quirks = len(history.older_messages), history.quirks
    if messages[:known] != history.older_messages:  # As a rule they are the same objects, so this is quick.
        return False
    places, new = [], []
    for place, message in enumerate(messages[known:], known):
        if kept := sendable(message, provider_id, quirks):
            places.append(place)
            new.append(kept)
    if form.opening and not known and new and new[0].role == "assistant":
        places.insert(0, 0)
        new.insert(0, form.opening)
    starts = _turn_starts(new)
    if known and (len(starts) < _RECENT_TURNS or starts[0] != 0):
        return False
    cut = starts[-_RECENT_TURNS] if len(starts) >= _RECENT_TURNS else 0
    if cut and places[cut]:
        older = [history.own_ids.given_to(it, provider_id) for it in new[:cut]]
        history.add_older(list(form.convert(older, quirks)))
        history.older_messages, new = messages[: places[cut]], new[cut:]
    own_ids = history.own_ids.copy()
    history.recent = list(form.convert([own_ids.given_to(it, provider_id) for it in new], quirks))
    return True


def _turn_starts(messages: list[kernel.Message]) -> list[int]:
    """Where each run of replies begins that something has followed."""
    is_reply = [message.role == "assistant" for message in messages]
    starts = [index for index, it in enumerate(is_reply) if it and not (index and is_reply[index - 1])]
    return starts[:-1] if is_reply and is_reply[-1] else starts


def _encode(value: object) -> bytes:
    try:
        return _to_json(value).encode()
    except ValueError:  # A call's 1e999 is read as infinity. Refusing it would fail each later request too.
        return dump_json(value).encode()
