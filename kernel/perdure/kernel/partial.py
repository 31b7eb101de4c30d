"""The text of the model call under way, for viewers who come late and for a cancel to keep."""

from io import StringIO

from perdure.kernel.events import Delta, TextDelta, ThinkingDelta


class PartialReply:
    def __init__(self, call_seq: int = 0) -> None:
        self.call_seq = call_seq
        self._text = StringIO(newline="")
        self._thinking = StringIO(newline="")

    @property
    def text(self) -> str:
        return self._text.getvalue()

    @property
    def thinking(self) -> str:
        return self._thinking.getvalue()

    def add(self, delta: Delta) -> Delta:
        """Keep a delta, and return it with its place filled in."""
        kept = self._text if isinstance(delta, TextDelta) else self._thinking
        offset = kept.tell()
        kept.write(delta.text)
        return type(delta)(delta.text, self.call_seq, offset)

    def so_far(self) -> list[Delta]:
        """Deltas that bring a viewer up to date."""
        whole: list[Delta] = [
            ThinkingDelta(self.thinking, self.call_seq),
            TextDelta(self.text, self.call_seq),
        ]
        return [delta for delta in whole if delta.text]
