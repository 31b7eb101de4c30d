"""Sets a leading `<think>` block apart from the rest of a reply, whole or as it streams."""

from collections.abc import Callable

_THINK, _END_THINK = "<think>", "</think>"


def split_thinking(text: str) -> tuple[str, str]:
    """Split a leading `<think>` block, which may be unclosed, from the rest of `text`."""
    stripped = text.lstrip()
    if not stripped.startswith(_THINK):
        return "", text
    thinking, _, rest = stripped.removeprefix(_THINK).partition(_END_THINK)
    return thinking.strip(), rest.lstrip()


class ThinkingFilter:
    """Passes on to `inner` the part of a streamed reply that `split_thinking` calls the rest."""

    def __init__(self, inner: Callable[[str], str]) -> None:
        self._inner = inner
        self._step: Callable[[str], str] = self._before
        self._spaces: list[str] = []
        self._held = ""

    def __call__(self, piece: str) -> str:
        return self._step(piece)

    def _before(self, piece: str) -> str:
        text = self._held + piece
        self._held = text.lstrip()
        self._spaces.append(text[: len(text) - len(self._held)])
        if self._held.startswith(_THINK):
            self._step = self._inside
            return self._inside("")
        if _THINK.startswith(self._held):
            return ""
        self._step = self._inner
        return self._inner("".join(self._spaces) + self._held)

    def _inside(self, piece: str) -> str:
        thinking, closed, rest = (self._held + piece).partition(_END_THINK)
        if not closed:
            self._held = thinking[-len(_END_THINK) :]
            return ""
        self._step = self._after
        return self._after(rest)

    def _after(self, piece: str) -> str:
        if not (rest := piece.lstrip()):
            return ""
        self._step = self._inner
        return self._inner(rest)
