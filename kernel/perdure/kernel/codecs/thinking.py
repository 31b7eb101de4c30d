"""Sets a model's reasoning apart from the rest of its reply, whole or as it streams."""

import re
from collections.abc import Callable, Sequence

_CLOSER_OF = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
OPENING_TAG = re.compile("|".join(map(re.escape, _CLOSER_OF)))
# With the same quotation mark on each side, a tag is only being spoken of.
_CLOSING_TAG = re.compile(rf"""(?P<quote>[`"'])?(?P<tag>{"|".join(map(re.escape, _CLOSER_OF.values()))})""")


def closing_tags(text: str) -> list[re.Match[str]]:
    """Each tag in `text` that could end reasoning."""
    found = _CLOSING_TAG.finditer(text)
    return [tag for tag in found if not (tag["quote"] and text.startswith(tag["quote"], tag.end()))]


def split_thinking(text: str, ends: Sequence[re.Match[str]]) -> tuple[str, str]:
    """Split `text` into reasoning and the rest. `ends` are those of its `closing_tags` that count.

    Reasoning runs to the last of them. It needs no opening tag, as many chat templates supply that.
    A block that opens the reply and is never closed takes all of it.
    """
    start = len(text) - len(text.lstrip())
    opening = OPENING_TAG.match(text, start)
    start = opening.end() if opening else start
    if ends:
        return text[start : ends[-1].start("tag")].strip(), text[ends[-1].end() :].lstrip()
    if not opening:
        return "", text
    thinking, _, rest = text[start:].partition(_CLOSER_OF[opening[0]])
    return thinking.strip(), rest.lstrip()


class ThinkingFilter:
    """Passes on to `inner` what follows a streamed reply's leading block of reasoning.

    Reasoning with no opening tag is known only at its end. The logged message replaces what was shown.
    """

    def __init__(self, inner: Callable[[str], str]) -> None:
        self._inner = inner
        self._step: Callable[[str], str] = self._before
        self._spaces: list[str] = []
        self._held = self._closer = ""

    def __call__(self, piece: str) -> str:
        return self._step(piece)

    def _before(self, piece: str) -> str:
        text = self._held + piece
        self._held = text.lstrip()
        self._spaces.append(text[: len(text) - len(self._held)])
        if opening := OPENING_TAG.match(self._held):
            self._step, self._closer = self._inside, _CLOSER_OF[opening[0]]
            return self._inside("")
        if any(tag.startswith(self._held) for tag in _CLOSER_OF):
            return ""
        self._step = self._inner
        return self._inner("".join(self._spaces) + self._held)

    def _inside(self, piece: str) -> str:
        thinking, closed, rest = (self._held + piece).partition(self._closer)
        if not closed:
            self._held = thinking[-len(self._closer) :]
            return ""
        self._step = self._after
        return self._after(rest)

    def _after(self, piece: str) -> str:
        if not (rest := piece.lstrip()):
            return ""
        self._step = self._inner
        return self._inner(rest)
