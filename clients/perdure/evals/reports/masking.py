"""Masking secrets in result files, and changing nothing else.

The kernel's redactor masks whatever follows a name such as `token`, which suits a command that awaits
approval but corrupts code and test output. Here it is kept away from assignments whose value is no secret.
"""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from perdure.kernel import (
    ContentBlock,
    DocumentBlock,
    MessageEvent,
    Steer,
    StoredEvent,
    WorkspaceChanged,
    default_redactor,
)
from perdure.kernel.internal import JSON_DEPTH_MAX, MASK, text_encoding

_SOURCE_FILE = re.compile(r"\.(?:pyi?|[cm]?[jt]sx?|go|rs|java|kt|scala|swift|cs|rb|php|lua|[ch](?:pp)?|cc)\Z")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-]) (?P<name>[\w-]{1,80}+) (?P<sign> \\?["']?:[ ]?+ | [ ]=[ ] | = )
    (?= (?>(?P<quote>\\?["'])?) (?P<value>[^\s"'`;|&<>(){}\[\]\\,]{0,200}+) (?P<next>.?) )""",
    re.VERBOSE,
)
_CHOSEN_BY_PEOPLE = re.compile(r"passw|passphrase|secret|(?:\A|[_-]|db|pg)pass\d*\Z", re.IGNORECASE)
_NAME = re.compile(r"[*!]{0,2}[A-Za-z_]\w*(?:(?:\??\.|::)[A-Za-z_]\w*)*!?", re.ASCII)
_WORDS = re.compile(r"[*!]{0,2}[A-Za-z_.]{1,60}[.:?]?")
_NAMES_A_SECRET = re.compile(r"(?:[_.](?i:pass|pw|secret|token|key)|[a-z](?:Pass|Secret|Token|Key))[a-z]*\Z")
_KEYWORD = re.compile(
    r"(?:str(?:ing)?|bytes|int|bool(?:ean)?|number|any|optional|secretstr|await|new|not|lambda|undefined|nil"
    r"|passed|failed|error|ok|required|missing|invalid)[.:?]?",
    re.IGNORECASE,
)
_SCHEMES = ("bearer", "basic", "token")
# A string or a number, as Python reads them. Each that is not a key must pair with one of `_scalars`.
_JSON_PART = re.compile(r'"(?:[^"\\]++|\\.|(?!))*+"(?P<colon>\s*+:)?|-?\d[\d.eE+-]*+|NaN|-?Infinity')
_LOOK_BACK_CHARS = 300


def masked(value: Any) -> Any:
    """A copy of a JSON value with its secrets masked."""
    return _masked(value, is_secret=False, depth=0)


def masked_file(path: str, text: str) -> str:
    """A file's text. In a programming language, only a string or a comment can hold a secret."""
    return _masked_plain(text, is_source=True) if _SOURCE_FILE.search(path) else _masked_text(text, 0)


def with_masked_files(event: StoredEvent) -> StoredEvent:
    """Files are written out as base64, where `masked` would not find a secret."""
    if not isinstance(event, WorkspaceChanged):
        return with_masked_documents(event)
    texts = [masked_file(it.path, it.content.decode(errors="surrogateescape")) for it in event.changes]
    changes = [
        replace(change, content=text.encode(errors="surrogateescape"))
        for change, text in zip(event.changes, texts, strict=True)
    ]
    return replace(event, changes=tuple(changes), git=())  # Git's objects cannot be masked.


def with_masked_documents(event: StoredEvent) -> StoredEvent:
    """Only a text can be masked. A PDF stays as it is."""

    def masked_block(block: ContentBlock) -> ContentBlock:
        if not (isinstance(block, DocumentBlock) and block.media_type.startswith("text/")):
            return block
        text = block.data.decode(text_encoding(block.data), "replace")
        return (
            block if (safe := masked_file(block.name, text)) == text else replace(block, data=safe.encode())
        )

    if not (isinstance(event, MessageEvent | Steer) and event.message.documents):
        return event
    return replace(
        event, message=replace(event.message, content=tuple(map(masked_block, event.message.content)))
    )


def _masked(value: Any, is_secret: bool, depth: int, key: str = "") -> Any:
    if depth > JSON_DEPTH_MAX:
        return MASK
    match value:
        case None | bool() | "":
            return value
        case Mapping():
            path = value.get("path")  # A file tool's other arguments are that file's text.
            is_source = not is_secret and isinstance(path, str) and _SOURCE_FILE.search(path)
            return {
                name: _masked_plain(item, is_source=True)
                if is_source and name in ("content", "old", "new") and isinstance(item, str)
                else _masked(item, is_secret or _holds_secret(str(name), key), depth + 1, str(name))
                for name, item in value.items()
            }
        case list() | tuple():
            return [_masked(item, is_secret, depth + 1) for item in value]
        case str() if not is_secret:
            return _masked_text(value, depth)
    return MASK if is_secret else value


def _holds_secret(key: str, parent_key: str) -> bool:
    """A schema only describes its properties, and a path only names a file."""
    return parent_key != "properties" and "/" not in key and _is_secret_name(key[-80:])


@functools.lru_cache(maxsize=4096)
def _is_secret_name(name: str) -> bool:
    return bool(default_redactor({name: "x"})[name] == MASK)


def _masked_text(text: str, depth: int) -> str:
    if text.lstrip().startswith(("{", "[")):
        try:
            parsed = json.loads(text, object_pairs_hook=_with_every_key)
        except (ValueError, RecursionError):
            return _masked_plain(text)
        return _with_values_replaced(text, _masked(parsed, False, depth + 1))
    return _masked_plain(text)


def _with_every_key(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return found


def _with_values_replaced(text: str, hidden: Any) -> str:
    """JSON text with the values of `hidden`, and its own layout."""
    values = _scalars(hidden)

    def replaced(part: re.Match[str]) -> str:
        if part["colon"]:
            return part[0]
        value = next(values)
        return part[0] if value == json.loads(part[0]) else json.dumps(value, ensure_ascii=False)

    try:
        return _JSON_PART.sub(replaced, text)
    except StopIteration:  # It is nested too deeply to be masked value by value.
        return _masked_plain(text)


def _scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif not (value is None or isinstance(value, bool)):
        yield value


def _masked_plain(text: str, *, is_source: bool = False) -> str:
    """The redactor gets the text in pieces, cut after each name whose value is dealt with here."""
    pieces, done = [], 0
    for found in _ASSIGNMENT.finditer(text):
        if found.start() < done or not _is_secret_name(found["name"]):
            continue
        line = text[max(found.start() - _LOOK_BACK_CHARS, 0) : found.end()].rpartition("\n")[2]
        if _is_code(found, line, is_source):
            pieces.append(default_redactor(text[done : found.end("name")]))
            done = found.end("name")
        elif end := _end_of_quoted(found):
            pieces += [default_redactor(text[done : found.end("quote")]), MASK]
            done = end
    return "".join([*pieces, default_redactor(text[done:])])


def _end_of_quoted(found: re.Match[str]) -> int:
    """Where a quoted secret ends. The redactor would leave all that follows a space in it."""
    start, quote, value = found.end("quote"), found["quote"], found["value"]
    if not (quote and value) or value.startswith("$") or value.lower() in _SCHEMES:
        return 0
    rest = found.string[start : start + _LOOK_BACK_CHARS].partition("\n")[0]
    secret, closed, _ = rest.partition(quote)
    return start + len(secret) if closed and not re.search(r"[{`]|\$\(", secret) else 0


def _is_code(found: re.Match[str], line: str, is_source: bool) -> bool:
    """Whether what follows a secret's name is an expression, a type or a plain word, and so no secret."""
    name, sign, value, after = found["name"], found["sign"], found["value"], found["next"]
    if quote := found["quote"]:  # In `"token=" + x` the quote ends a string.
        return line.count(quote[-1]) % 2 == 1 and value[:1] in ("", "+", ".", "%")
    if value.lower() in _SCHEMES and after == " ":
        return False
    if value[:1] in ("=", ":") or (_NAME.fullmatch(value) and after in ("(", "[")):
        return True
    is_quoted = line.count('"') % 2 or line.count("'") % 2
    if is_source and not (is_quoted or "#" in line or "//" in line or name.isupper()):
        return True
    before = line[: -len(found[0])]
    if sign == "=" and (name.isupper() or name.startswith("-") or before.endswith(("?", "&"))):
        return False  # A variable of the environment, an option, or part of a URL.
    if before.endswith("://"):
        return False
    if not _CHOSEN_BY_PEOPLE.search(name):  # A token or a key is made by a machine, and looks it.
        return len(value) < 6 or (bool(_WORDS.fullmatch(value)) and not re.search(r"[A-Za-z]{20}", value))
    if not _WORDS.fullmatch(value):
        return False
    is_argument = sign == "=" and before.count("(") > before.count(")")
    is_attribute = value.startswith(("self.", "this.", "args.", "config.", "settings."))
    is_named = value == name or _NAMES_A_SECRET.search(value)
    return bool(is_argument or is_attribute or is_named or _KEYWORD.fullmatch(value))
