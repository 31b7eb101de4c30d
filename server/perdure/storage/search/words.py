"""Text as the lexemes of a `tsvector`, and a search as a `tsquery`.

Postgres's own parser is not used. It folds case only as the database's locale does, which in the embedded
Postgres is for ASCII alone, and it keeps `order-7` or a URL in pieces that nobody would type.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator

from perdure.kernel import RefusedError
from perdure.storage.commits.projection import as_column

SEARCH_WORDS_MAX = 64

_WORD_CHARS_MAX = 32
_TAG_CHARS_MAX = 300
_PREFIX_CHARS_MIN = 3
_ACCENTS = re.compile("[\u0300-\u036f]")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese.
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")


def words_of(text: str) -> list[str]:
    """Each word once, without case or accents. A script that has no spaces gives pairs of characters."""
    found: dict[str, None] = {}
    for run, word in _split(text):
        if word:
            found[word[:_WORD_CHARS_MAX]] = None
        else:
            found.update(dict.fromkeys(run[at : at + 2] for at in range(len(run))))
    return list(found)


def terms_of(search: str) -> list[str]:
    """A query for each word of a search. A word of letters also matches the start of a longer one."""
    terms = []
    for run, word in _split(search):
        if word:
            is_prefix = word.isalpha() and len(word) >= _PREFIX_CHARS_MIN
            terms.append(term(word[:_WORD_CHARS_MAX], is_prefix=is_prefix))
        else:
            terms += [term(run[at : at + 2], is_prefix=len(run) == 1) for at in range(max(len(run) - 1, 1))]
    if len(terms := list(dict.fromkeys(terms))) > SEARCH_WORDS_MAX:
        raise RefusedError(
            "invalid", f"a search can have {SEARCH_WORDS_MAX} words, and this has {len(terms)}"
        )
    return terms


def trigrams_of(text: str) -> list[str]:
    """Lexemes by which `substring_query` finds any part of `text`."""
    text = _on_one_line(text.casefold())
    return list({f"#{text[at : at + 3]}" for at in range(len(text))})


def substring_query(text: str) -> str:
    """Matches the trigrams of all text that holds `text`, and of some that does not."""
    text = _on_one_line(text.casefold())[:_TAG_CHARS_MAX]
    if len(text) < 3:
        return term(f"#{text}", is_prefix=True)
    starts = sorted({*range(0, len(text) - 2, 3), len(text) - 3})
    return all_of(term(f"#{text[at : at + 3]}") for at in starts)


def tag(name: str, value: str = "") -> str:
    """A lexeme that no text gives, so that one index serves filters and words together."""
    return f"={name}:{_on_one_line(value[:_TAG_CHARS_MAX])}"


def tagged(name: str, value: str = "") -> str:
    return term(tag(name, value))


def term(lexeme: str, *, is_prefix: bool = False) -> str:
    quoted = lexeme.replace("\\", "\\\\").replace("'", "''")
    return f"'{quoted}'" + ":*" * is_prefix


def all_of(queries: Iterable[str]) -> str:
    return f"({' & '.join(queries)})"


def any_of(queries: Iterable[str]) -> str:
    return f"({' | '.join(queries)})"


def _split(text: str) -> Iterator[tuple[str, ...]]:
    folded = _ACCENTS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return (match.groups("") for match in _WORD.finditer(folded))


def _on_one_line(text: str) -> str:
    """Lexemes travel to Postgres one to a line."""
    return as_column(text).replace("\n", " ")
