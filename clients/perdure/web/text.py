"""Other people's text as HTML that is still only text."""

import json
import re
from collections.abc import Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup, escape

from perdure.client import reveal
from perdure.client.invisible import TERMINAL_CODE

_MARK = re.compile(r"⟨U\+[0-9A-F]{4,6}⟩")
_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_COLOURS = dict.fromkeys(("", "30", "37", "39", "90", "97"), "") | {
    f"{shade}{number}": tone
    for shade in "39"
    for number, tone in enumerate(("bad", "good", "warn", "busy", "violet", "accent"), 1)
}
_NOT_ASCII = re.compile(r"[^\x00-\x7e]")


def exact(text: object) -> Markup:
    """For what is being approved: every character that a reader would miss becomes a visible mark."""
    return _marked(reveal(str(text)))


def prose(text: object) -> Markup:
    """Like `exact`, but leaves the joiners and spaces that ordinary writing needs."""
    return _marked(reveal(str(text), prose=True))


def terminal(output: str) -> Markup:
    """What a program printed, in its colours. No code can move or hide text: the others are left out."""
    html, colour = [], ""
    for index, piece in enumerate(TERMINAL_CODE.split(re.sub(r"\r+\n?", "\n", output))):
        if index % 2 == 0:
            html.append(
                Markup('<span class="{}">{}</span>').format(colour, prose(piece)) if colour else prose(piece)
            )
        elif piece.endswith("m"):
            for code in re.sub(r"[34]8;(5;\d*|2(;\d*){3})", "39", piece[2:-1]).split(";"):
                colour = _COLOURS.get(code.lstrip("0"), colour)
    return Markup().join(html)


def markdown(text: str) -> Markup:
    """Markdown with no raw HTML and no images. Links go only to the web or to mail."""
    return Markup(_markdown.render(reveal(text, prose=True)))


def as_json(value: Any) -> str:
    """Indented JSON in which invisible characters are escapes, so that it can be read and edited."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return _NOT_ASCII.sub(
        lambda char: char[0] if reveal(char[0]) == char[0] else json.dumps(char[0])[1:-1], text
    )


def _marked(text: str) -> Markup:
    return Markup(_MARK.sub(r'<mark class="invisible">\g<0></mark>', str(escape(text))))


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))


def _image(renderer: RendererHTML, tokens: Sequence[Token], index: int, *_: Any) -> str:
    # Fetching an image would carry off whatever the model put in its address.
    token = tokens[index]
    return (
        f'<span class="muted">[image not loaded: {escape(token.content)} {escape(token.attrs["src"])}]</span>'
    )


def _link(renderer: RendererHTML, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    token = tokens[index]
    token.attrs |= {"rel": "noopener noreferrer", "target": "_blank", "title": token.attrs["href"]}
    return renderer.renderToken(tokens, index, options, env)


def _cell(renderer: RendererHTML, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    token = tokens[index]
    if style := token.attrs.pop("style", None):  # The content policy forbids inline styles.
        token.attrs["class"] = str(style).removeprefix("text-align:")
    return renderer.renderToken(tokens, index, options, env)


_markdown = _Markdown("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
for _name, _rule in {"image": _image, "link_open": _link, "th_open": _cell, "td_open": _cell}.items():
    _markdown.add_render_rule(_name, _rule)
