"""Showing the characters that a reader would not see, or that a terminal would obey."""

import re
import unicodedata

TERMINAL_CODE = re.compile(r"(\x1b\[[0-9;?]{0,64}[A-Za-z])")  # Such as a change of colour.

_NOT_PLAIN = re.compile(r"[^\t\n\x20-\x7e]")
_HIDDEN_CATEGORIES = frozenset({"Cc", "Cf", "Cs", "Co", "Zl", "Zp", "Zs"})
# Letters, marks and reserved code points that draw nothing: fillers, variation selectors, tags and so on.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2065\u2800\u3164\ufe00-\ufe0f\uffa0\ufff0-\ufff8"
    r"\U000e0000-\U000e0fff]"
)
_JOINERS = "\u200c\u200d\ufe0e\ufe0f"


def reveal(text: str, *, prose: bool = False) -> str:
    """Write each control, invisible or direction-changing character as a mark such as `⟨U+202E⟩`.

    Newlines and tabs stay. `prose` is for text that is only read, never approved: it also keeps wide and
    non-breaking spaces and the joiners that emoji and some scripts need, and takes CRLF for a newline.
    """
    if prose:
        text = text.replace("\r\n", "\n")

    def mark(match: re.Match[str]) -> str:
        char = match[0]
        if not _is_hidden(char) or (prose and _belongs_in_prose(text, match.start())):
            return char
        return f"⟨U+{ord(char):04X}⟩"

    return _NOT_PLAIN.sub(mark, text)


def _is_hidden(char: str) -> bool:
    return unicodedata.category(char) in _HIDDEN_CATEGORIES or bool(_BLANK.match(char))


def _belongs_in_prose(text: str, index: int) -> bool:
    char = text[index]
    if char not in _JOINERS:
        return unicodedata.category(char) == "Zs"
    before = text[max(index - 2, 0) : index]
    if char == "\u200d":
        before = before.removesuffix("\ufe0f")
    return bool(before) and not before[-1].isascii() and not _is_hidden(before[-1])
