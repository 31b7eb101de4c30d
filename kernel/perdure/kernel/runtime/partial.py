"""The text of the model call under way, for viewers who come late and for a cancel to keep."""

from perdure.kernel.events import Delta, TextDelta, ThinkingDelta


class PartialReply:
    def __init__(self, call_seq: int = 0) -> None:
        self.call_seq = call_seq
        self._pieces: dict[type[Delta], list[str]] = {ThinkingDelta: [], TextDelta: []}
        self.lengths: dict[type[Delta], int] = {ThinkingDelta: 0, TextDelta: 0}

    @property
    def text(self) -> str:
        return "".join(self._pieces[TextDelta])

    @property
    def thinking(self) -> str:
        return "".join(self._pieces[ThinkingDelta])

    def add(self, kind: type[Delta], text: str) -> Delta:
        """Keep more text, and return it as a delta with its place filled in."""
        delta = kind(text, self.call_seq, self.lengths[kind])
        self.keep(kind, text)
        return delta

    def keep(self, kind: type[Delta], text: str) -> None:
        self._pieces[kind].append(text)
        self.lengths[kind] += len(text)

    def so_far(self) -> list[Delta]:
        """Deltas that bring a viewer up to date."""
        whole = [kind("".join(pieces), self.call_seq) for kind, pieces in self._pieces.items()]
        return [delta for delta in whole if delta.text]


NO_REPLY = PartialReply()
"""Between model calls. Nothing may be added to it."""
