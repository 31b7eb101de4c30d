"""Markdown that is shown while it is still being written."""

import re

from markdown_it import MarkdownIt
from rich.console import COLOR_SYSTEMS, Console
from rich.markdown import Markdown

from perdure.cli.display.output import has_colour
from perdure.cli.display.terminal import print_above_prompt, tell_above_prompt
from perdure.client import reveal

_PREVIEW_CHARS_MAX = 4000
_PREVIEW_LINES_MAX = 12
# With HTML on, rich would leave out anything that looks like a tag.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_NEW_BLOCK = re.compile(r"\n\r?\n(?=\S)")


class MarkdownScreen:
    """Prints each block of a reply once it is whole. The prompt shows the unfinished one, by `preview`."""

    def __init__(self) -> None:
        self._console = Console()
        self._unfinished = ""

    def write(self, text: str) -> None:
        searched = max(len(self._unfinished) - 3, 0)
        self._unfinished += text
        if _NEW_BLOCK.search(self._unfinished, searched):
            lines = self._unfinished.replace("\r\n", "\n").split("\n")
            blocks = _PARSER.parse(reveal(self._unfinished, prose=True))
            last_start = max((block.map[0] for block in blocks if block.level == 0 and block.map), default=0)
            if last_start:
                self._print("\n".join(lines[:last_start]), gap=True)
                self._unfinished = "\n".join(lines[last_start:])

    def end_reply(self) -> None:
        self._print(self._unfinished, gap=False)
        self._unfinished = ""

    def line(self, text: str, style: str = "") -> None:
        self.end_reply()
        tell_above_prompt(text, style)

    def preview(self) -> list[str]:
        """The last lines of the unfinished block."""
        if len(self._unfinished) > _PREVIEW_CHARS_MAX:  # Too long to lay out at every key and delta.
            lines = reveal(self._unfinished[-_PREVIEW_CHARS_MAX // 4 :], prose=True).expandtabs().split("\n")
        else:
            lines = self._render(self._unfinished)
        return lines[-_PREVIEW_LINES_MAX:]

    def _print(self, source: str, *, gap: bool) -> None:
        if lines := self._render(source):
            print_above_prompt("\n".join(lines) + "\n" * gap)

    def _render(self, source: str) -> list[str]:
        markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = _PARSER.parse(reveal(source, prose=True))
        colours = COLOR_SYSTEMS.get(self._console.color_system or "") if has_colour() else None
        lines = []
        for segments in self._console.render_lines(markdown, pad=False):
            parts = []
            for text, style, _ in segments:
                safe = reveal(text, prose=True)  # Again, since Markdown has decoded entities such as &#8238;.
                parts.append(style.update_link().render(safe, color_system=colours) if style else safe)
            lines.append("".join(parts).rstrip())
        text = "\n".join(lines).strip("\n")
        return text.split("\n") if text else []
