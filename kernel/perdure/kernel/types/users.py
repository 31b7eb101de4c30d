"""Who a session is for, and what its creator has said about it."""

import re
from collections.abc import Mapping

from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.text import dump_json, parse_object

USER_ID_CHARS_MAX = 255  # As OpenID Connect allows a subject.
CONTEXT_BYTES_MAX = 16_000
LABELS_MAX = 20
LABEL_VALUE_CHARS_MAX = 200
TITLE_CHARS_MAX = 120

_LABEL_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9_./-]{0,62}")
_VIA = " via "


@frozen
class User:
    """A person: the subject `id` of an `issuer`. There is no issuer if only a backend vouches for them."""

    id: str
    issuer: str = ""
    groups: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """How events credit them. No token has such a name, since a token's has no spaces."""
        return f"{self.id} ({self.issuer.removeprefix('https://') or 'user'})"

    def name_via(self, token: str) -> str:
        """How events credit a token that acts for them."""
        return self.name + _VIA + token

    def is_same_as(self, other: "User | None") -> bool:
        return other is not None and (self.id, self.issuer) == (other.id, other.issuer)


def people_in(by: str) -> tuple[str, ...]:
    """Everyone whom an event's `by` credits: one name, or a user and the token that acted for them."""
    user, via, token = by.rpartition(_VIA)
    return (user, token) if via and user.endswith(")") and " " not in token else (by,)


def checked_user(user: User) -> User:
    if not (isinstance(user.id, str) and 0 < len(user.id) <= USER_ID_CHARS_MAX and user.id.isprintable()):
        raise RefusedError("invalid", f"a user's id is 1 to {USER_ID_CHARS_MAX} printable characters")
    return user


def checked_context(context: str) -> str:
    """A JSON object's text in its standard form, or nothing for an empty one."""
    if (size := len(context.encode(errors="replace"))) > CONTEXT_BYTES_MAX:
        raise RefusedError("limit", f"context has {size}, over the limit of {CONTEXT_BYTES_MAX} bytes")
    try:
        parsed = parse_object(context or "{}")
    except ValueError as error:
        raise RefusedError("invalid", f"context: {error}") from None
    return dump_json(parsed) if parsed else ""


def checked_labels(labels: Mapping[str, str]) -> tuple[str, ...]:
    """Each label as `key=value`, sorted."""
    if len(labels) > LABELS_MAX:
        raise RefusedError("limit", f"labels has {len(labels)}, over the limit of {LABELS_MAX} labels")
    for key, value in labels.items():
        if not (isinstance(key, str) and _LABEL_KEY.fullmatch(key)):
            raise RefusedError(
                "invalid", f"{key!r:.80} is no label's key: use 1 to 63 letters, digits and _./-"
            )
        if not (isinstance(value, str) and 0 < len(value) <= LABEL_VALUE_CHARS_MAX and value.isprintable()):
            raise RefusedError(
                "invalid", f"the label {key} needs 1 to {LABEL_VALUE_CHARS_MAX} printable characters of text"
            )
    return tuple(sorted(f"{key}={value}" for key, value in labels.items()))


def labels_by_key(labels: tuple[str, ...] | list[str]) -> dict[str, str]:
    return {key: value for key, _, value in (label.partition("=") for label in labels)}


def checked_title(title: str) -> str:
    title = " ".join(title.split())
    if len(title) > TITLE_CHARS_MAX:
        raise RefusedError("limit", f"title has {len(title)}, over the limit of {TITLE_CHARS_MAX} characters")
    return title
