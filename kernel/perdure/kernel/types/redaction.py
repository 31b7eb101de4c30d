"""Masks secrets in what leaves the log: approval requests, audit events, logs and spans.

An approver must still see what a call does. So, but for the lines of a private key, a mask inside text
never covers a space, a quote, a shell operator or a substitution: where a secret holds one, the
mask ends there. Each pattern starts at a boundary and never rereads a run, which keeps time linear.

A possessive group ends in `|(?!)`, which never matches. Without it, Python before 3.11.5, which Debian 12
has, keeps what the group's last, failed try had read.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from perdure.kernel.types.text import JSON_DEPTH_MAX, same_json

MASK = "[redacted]"
_ABSENT = object()

Redactor: TypeAlias = Callable[[Any], Any]
"""Takes text or any JSON value, and returns a copy of the same shape with its secrets masked."""

# Matched at the end of a name, so `access_token` is a secret while `max_tokens` and `token_count` are not.
_SECRET_NAME = (
    r"(?:pass(?:words?|wd|phrase)|secrets?|token|credentials?|authorization|cookies?"
    r"|(?:api|access|secret|private|signing|encryption)[_ -]?keys?)"
    r"(?:[_ -]?(?:value|string|hash|confirm(?:ation)?))?\d{0,2}"
)
_SECRET_KEY = re.compile(rf"{_SECRET_NAME}\Z", re.IGNORECASE)
_SUBSTITUTION = re.compile(r"\$\(|`[^`]++`")

_LINE_BREAK = r"(?:\s|\\++[nr]|\d{1,6}\t|(?!))*+"  # Also as escaped in JSON, or numbered by `cat -n`.
_KEY_LINE = r"""(?:
    (?=[a-z0-9+/]*+[A-Z=]) (?:
        [A-Za-z0-9+/]{40,}+ ={0,2}+
        | (?!/) =?+ [A-Za-z0-9+/]++ ={0,2}+ (?=[\r\n"']|\\++[nr]|[ ]?-----END|\Z))
    | (?:Proc-Type|DEK-Info|Version|Comment): [\w ,./:+-]*+
)"""
_KEY_LABEL = r"[A-Z0-9 ]{0,20}PRIVATE[ ]KEY(?:[ ]BLOCK)?-----"
_PRIVATE_KEY = re.compile(
    rf"-----BEGIN{_KEY_LABEL} (?:{_LINE_BREAK}{_KEY_LINE}|(?!))++ (?:{_LINE_BREAK}-----END{_KEY_LABEL})?",
    re.VERBOSE,
)

_API_KEY = re.compile(
    r"""
    (?: (?<![\w@-]) | (?<=\\[nrt]) )
    (?: (?<!://) | (?=[\w.-]++ (?::[\w-]*+)? @) )  # Never a URL's host.
    (?: eyJ[\w-]++ \. e[\w-]++ \. [\w-]*+
      | (?:sk-|glpat-|xox[a-z]-|gh[pousr]_|github_pat_|[sr]k_(?:live|test)_) [\w-]{10,}+
      | pd_[0-9a-f]{48}
      | (?:AKIA|ASIA) [A-Z0-9]{16,}+ )
    """,
    re.VERBOSE | re.ASCII,
)

_INERT = r"""(?:[^\s"'`;|&<>(){}\\$]|\$(?![({A-Z_]))"""  # A character that a shell would not act on.
_URL_PASSWORD = re.compile(
    rf"""(?P<lead>://[^\s:/?\#\\"']*+:) (?=[^\s/?\#\\"']*@) (?!\$)
    (?: (?:(?![/?\#]){_INERT})+(?=@) | (?:(?![/?\#@]){_INERT}|(?!))++ )""",
    re.VERBOSE,
)
_CREDENTIAL = re.compile(
    r"""(?P<lead> authorization\\?["']?[ ]?[:=][ ]?\\?["']?(?:bearer|basic|token)[ ]{1,8}
        | \bbearer[ ]{1,8} (?=[\w.~+/-]{8}) (?![a-z]{1,15}+(?![\w~+/=-]|\.\w)) )
    \w[\w.~+/-]*+ =*+ (?![@:])""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)
_AT_HOST = r"@[\w-]{1,64}+\.\w"
# `NAME= word` runs the word as a command, so `=` takes a space after it only with one before it.
_ASSIGNMENT = re.compile(
    rf"""(?P<lead>
        (?i:{_SECRET_NAME}) (?: \\?["']?:[ ]?+(?![/~.-]|[\w.+-]{{1,64}}+{_AT_HOST}) | = | [ ]=[ ] )
        | --(?i:password|token|api-key|secret)[ ](?![/~.-]) )
    (?>(?P<quote>\\?["'])?)
    (?! [$\[] | (?i:bearer|basic|token)[ ] | (?:true|false|null|None)\b )
    (?(quote) (?:(?!{_AT_HOST}){_INERT}|(?!))++ | (?:(?!{_AT_HOST}|,|://){_INERT}|(?!))++ )""",
    re.VERBOSE,
)

# A pattern is tried only on text that holds one of its clues, which are far quicker to look for.
_MASKINGS = (
    (_PRIVATE_KEY, MASK, ("private key",)),
    (_URL_PASSWORD, rf"\g<lead>{MASK}", ("://",)),
    (_CREDENTIAL, rf"\g<lead>{MASK}", ("authorization", "bearer")),
    (
        _ASSIGNMENT,
        rf"\g<lead>\g<quote>{MASK}",
        ("pass", "secret", "token", "credential", "authorization", "cookie", "key"),
    ),
    (_API_KEY, MASK, ("eyj", "sk-", "glpat-", "xox", "_", "akia", "asia")),
)


def default_redactor(value: Any) -> Any:
    """Return a copy of `value`, which is text or any JSON value, with its secrets masked.

    It masks bearer tokens, JWTs, well-known kinds of API key, private-key blocks, passwords in URLs,
    and values under names such as `password`, `secret`, `token` and `api_key`. Mail addresses, hosts,
    shell syntax and counters such as `max_tokens` stay readable. It takes linear time.
    """
    return _redact(value, is_secret=False, depth=0)


def check_masks(edited: Any, shown: Any, path: str = "") -> None:
    """Raise `ValueError`, with its path, for a mask that an approver's edit has altered or moved.

    Only a value that is left exactly as `shown`, in the same place, can be given its secret back.
    """
    if same_json(edited, shown):
        return
    if isinstance(edited, Mapping):
        for key, item in edited.items():
            inner = f"{path}.{key}" if path else key
            if MASK in key and _child(shown, key) is _ABSENT:
                raise _altered(inner)
            check_masks(item, _child(shown, key), inner)
    elif isinstance(edited, list | tuple):
        _refuse_moved_items(edited, shown, path)
        for index, item in enumerate(edited):
            check_masks(item, _child(shown, index), f"{path}.{index}")
    elif _holds_mask(edited):
        raise _altered(path)


def _redact(value: Any, is_secret: bool, depth: int) -> Any:
    if depth > JSON_DEPTH_MAX:
        return MASK
    match value:
        case None | bool() | "":
            return value
        case str():
            return MASK if is_secret and not _SUBSTITUTION.search(value) else _redact_text(value)
        case Mapping():
            return {
                key: _redact(item, is_secret or bool(_SECRET_KEY.search(str(key))), depth + 1)
                for key, item in value.items()
            }
        case list() | tuple():
            items = [_redact(item, is_secret, depth + 1) for item in value]
            return items if isinstance(value, list) else tuple(items)
    return MASK if is_secret else value


def _redact_text(text: str) -> str:
    lowered = text.lower()
    for pattern, replacement, clues in _MASKINGS:
        if any(clue in lowered for clue in clues):
            text = pattern.sub(replacement, text)
    return text


def _refuse_moved_items(edited: Any, shown: Any, path: str) -> None:
    """All masks look alike, so an item that slid into another's place would be given the other's secret."""
    masked = [item for item in shown if _holds_mask(item)] if isinstance(shown, list | tuple) else []
    if len(masked) < 2:
        return
    resized = len(edited) != len(shown)
    for index, item in enumerate(edited):
        if not _holds_mask(item):
            continue
        if same_json(item, _child(shown, index)):
            moved = resized and masked.count(item) > 1
        else:  # With one item edited in place the rest vouch for its position.
            others = (other for at, other in enumerate(edited) if at != index and at < len(shown))
            expected = (other for at, other in enumerate(shown) if at != index)
            moved = resized or item in masked or not all(map(same_json, others, expected))
        if moved:
            raise _altered(f"{path}.{index}")


def _child(parent: Any, step: str | int) -> Any:
    if isinstance(step, int):
        return parent[step] if isinstance(parent, list | tuple) and step < len(parent) else _ABSENT
    return parent.get(step, _ABSENT) if isinstance(parent, Mapping) else _ABSENT


def _holds_mask(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_mask, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_holds_mask, value))
    return isinstance(value, str) and MASK in value


def _altered(path: str) -> ValueError:
    return ValueError(
        f"{path!r} holds {MASK} but was altered or moved: leave it exactly as shown, or write it out in full"
    )
