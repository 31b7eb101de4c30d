"""What a shell command would do, piece by piece, for rules to judge."""

from __future__ import annotations

import functools
import itertools
import os
import re
import shlex
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from perdure.kernel.types.errors import needs_packages

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

_PARSED_BYTES_MAX = 100_000
_PIECES_MAX = 500
_NESTING_MAX = 4
# Syntax that does nothing but run, join or spell the commands inside it. Anything else is unclear.
_PLAIN = frozenset(
    {
        *("program", "list", "pipeline", "subshell", "compound_statement", "negated_command", "comment"),
        *("if_statement", "elif_clause", "else_clause", "while_statement", "do_group"),
        *("redirected_statement", "command_substitution", "process_substitution", "variable_assignments"),
        *("command_name", "word", "number", "string", "string_content", "raw_string", "concatenation"),
        *("variable_name", "special_variable_name", "file_descriptor"),
        *("heredoc_start", "heredoc_body", "herestring_redirect", "heredoc_content"),
        *("heredoc_end", "test_operator", "unary_expression", "binary_expression", "brace_expression"),
    }
)
_BUILTINS = frozenset({"declaration_command", "unset_command", "test_command"})
_ON_ONE_LINE = _BUILTINS | {"command", "redirected_statement", "file_redirect", "herestring_redirect"}
_AROUND_A_COMMAND = frozenset({"redirected_statement", "list", "pipeline", "negated_command"})
_SHELLS = frozenset({"bash", "sh", "dash", "zsh", "ksh", "eval", "su", "trap", "watch"})
_WRAPPERS = _SHELLS | {
    *("builtin", "busybox", "command", "coproc", "doas", "env", "exec", "find", "flock", "ionice", "nice"),
    *("nohup", "setsid", "stdbuf", "sudo", "time", "timeout", "xargs"),
}
_WRAPPER_WORDS_MAX = 12
_HARMLESS_REDIRECT = re.compile(r"\d*(?:[<>]&\s*(?:\d+|-)|(?:&?>>?|<)\s*/dev/null)")
_PLAIN_EXPANSION = re.compile(r"\$\{\w+\}")
_NAMED_DESCRIPTOR = re.compile(r"\{[^\W\d][^,.]*\}")  # `{name}>file` assigns to the variable.
_ZERO_DESCRIPTOR = re.compile(r"\b0\d*(?=[<>])")
_HERE_DOCUMENT = re.compile(r"""\d*<<(-?)[ \t]*(['"]?)(\w+)\2(?:[ \t][^\n\\'"`]*)?\n(.*)""", re.DOTALL)
_SUBSTITUTION = re.compile(r"`|\$[({\[]")
# The grammar and bash disagree on where these split words.
_MISREAD = re.compile(r"[^\S \t\n]|[\x00-\x08\x0e-\x1f]|\S\\\n|\n\\|\\[ \t]#")


@dataclass(slots=True)
class Reading:
    """`pieces` must each be allowed. `aliases` are other spellings, and commands that a piece would run
    in turn, for which a rule can only tighten the verdict."""

    pieces: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)
    intricate: bool = False  # It has syntax, such as loops or arithmetic, that can change what a piece does.
    opaque: bool = False  # It may run commands that are not listed.

    @property
    def unclear(self) -> bool:
        return self.intricate or self.opaque


def read_command(command: str, nesting: int = 0) -> Reading:
    """Split a command into its simple commands, variable assignments and redirects to or from files."""
    source = command.encode(errors="replace")
    if len(source) > _PARSED_BYTES_MAX or nesting > _NESTING_MAX:
        return Reading(opaque=True)
    root = _parser().parse(source).root_node
    reading = Reading(opaque=root.has_error or bool(_MISREAD.search(command)))
    pending = [root]
    claimed: set[Node] = set()
    while pending and len(reading.pieces) + len(reading.aliases) < _PIECES_MAX:
        node = pending.pop()
        _read_node(node, reading, nesting)
        if node.type == "command":
            claimed.update(_arguments(node))
        elif stray := [word for word in _words_after_target(node) if word not in claimed]:
            reading.opaque = True  # After several redirects, the grammar can give the last one the command.
            _read_nested(source[stray[0].start_byte :].decode(errors="replace"), reading, nesting)
        if node.type in _ON_ONE_LINE:
            _read_joined_lines(node, source, reading, nesting)
        if node.type == "number" and source[node.end_byte : node.end_byte + 1] in (b"<", b">"):
            reading.opaque = True  # The grammar takes the 0 of `0<file` for a word, even for the program.
            if (plainer := _ZERO_DESCRIPTOR.sub("", command)) != command:
                _read_nested(plainer, reading, nesting)
        if node.type == "heredoc_end":  # The grammar takes any line that begins with the word for the end.
            reading.opaque |= source[node.end_byte : node.end_byte + 1] not in (b"", b"\n")
        pending += reversed(node.named_children)
    reading.opaque |= bool(pending)
    return reading


def _read_node(node: Node, reading: Reading, nesting: int) -> None:
    match node.type:
        case "command":
            _read_simple_command(node, reading, nesting)
        case "file_redirect":
            target = node.child_by_field_name("destination")
            text = _text(node)[: len(_text(node)) if target is None else _chars_until(node, target)]
            if not _HARMLESS_REDIRECT.fullmatch(text):
                reading.pieces.append(text)
        case "variable_assignment":
            reading.pieces.append(_text(node))
        case "expansion":
            reading.intricate |= not _PLAIN_EXPANSION.fullmatch(_text(node).strip())
            _read_unparsed(_text(node).strip()[2:-1], reading, nesting)
        case "simple_expansion":  # The grammar joins a lone `$` to the next word, even on the next line.
            reading.opaque |= len(_text(node).split()) > 1
        case "heredoc_redirect":
            _read_here_document(_text(node), reading, nesting)
        case "command_substitution" if _text(node).lstrip().startswith("`") and "\\" in _text(node):
            _read_unparsed(_text(node).strip()[1:-1].replace("\\", ""), reading, nesting)
            reading.opaque = True
        case "compound_statement":
            reading.intricate |= _text(node).startswith("((")
        case kind if kind in _BUILTINS:
            reading.pieces.append(_text(node))
        case kind:
            reading.intricate |= kind not in _PLAIN


def _read_simple_command(node: Node, reading: Reading, nesting: int) -> None:
    name = node.child_by_field_name("name")
    words = [_text(word) for word in (*([name] if name else ()), *_arguments(node))]
    if not words:
        return
    reading.pieces.append(" ".join(words))
    reading.opaque |= bool(set(words[0]) & set("$`*?[{"))  # Its name is only known when it runs.
    reading.intricate |= any(map(_NAMED_DESCRIPTOR.fullmatch, words))
    words = [_unquoted(word) for word in words]
    program = os.path.basename(words[0])
    starts = range(min(len(words), _WRAPPER_WORDS_MAX) if program in _WRAPPERS else 1)
    for start in starts:
        inner = os.path.basename(words[start])
        reading.aliases.append(" ".join([inner, *words[start + 1 :]]))
        for script in words[start + 1 : _WRAPPER_WORDS_MAX] if inner in _SHELLS else ():
            if not script.startswith("-"):
                _read_nested(script, reading, nesting)


def _read_joined_lines(node: Node, source: bytes, reading: Reading, nesting: int) -> None:
    """After `a | b | c`, the grammar can take the next line's words for more arguments."""
    for before, after in itertools.pairwise(node.children):
        if b"\n" in source[before.end_byte : after.start_byte].replace(b"\\\n", b""):
            reading.opaque = True
            _read_nested(source[after.start_byte :].decode(errors="replace"), reading, nesting)
            return


def _arguments(command: Node) -> list[Node]:
    """In `git push >log --force`, the grammar gives `--force` to the redirect."""
    arguments, node = command.children_by_field_name("argument"), command
    redirects = command.children_by_field_name("redirect")
    while (parent := node.parent) and parent.type in _AROUND_A_COMMAND:
        if parent.type == "redirected_statement":
            redirects += parent.children_by_field_name("redirect")
        elif parent.end_byte != node.end_byte:
            break
        node = parent
    for redirect in redirects:
        redirects += redirect.children_by_field_name("redirect")
        arguments += _words_after_target(redirect)
    return sorted(arguments, key=lambda argument: argument.start_byte)


def _words_after_target(redirect: Node) -> list[Node]:
    if not redirect.type.endswith("_redirect"):
        return []
    closes = any(child.type in (">&-", "<&-") for child in redirect.children)
    destinations = redirect.children_by_field_name("destination")
    return destinations[0 if closes else 1 :] + redirect.children_by_field_name("argument")


def _read_here_document(text: str, reading: Reading, nesting: int) -> None:
    """The grammar misplaces the ends of unusual ones, so only the plain form is trusted."""
    if not (parts := _HERE_DOCUMENT.fullmatch(text.lstrip())):
        reading.opaque = True
        return
    strips_tabs, quote, end, body = parts.groups()
    lines = [line.lstrip("\t") if strips_tabs else line for line in body.split("\n")]
    reading.opaque |= lines[-1] != end or end in lines[:-1]
    if not quote:
        _read_unparsed(body, reading, nesting)


def _read_unparsed(text: str, reading: Reading, nesting: int) -> None:
    """Text in which bash makes substitutions that the grammar can miss."""
    if _SUBSTITUTION.search(text):
        reading.opaque = True
        _read_nested(text, reading, nesting)


def _read_nested(script: str, reading: Reading, nesting: int) -> None:
    if len(reading.aliases) >= _PIECES_MAX:
        reading.opaque = True
        return
    nested = read_command(script, nesting + 1)
    reading.aliases += nested.pieces + nested.aliases
    reading.intricate |= nested.intricate
    reading.opaque |= nested.opaque


def _unquoted(word: str) -> str:
    if not set(word) & set("'\"\\"):
        return word
    try:
        return "".join(shlex.split(word))
    except ValueError:
        return word


def _chars_until(outer: Node, inner: Node) -> int:
    return len((outer.text or b"")[: inner.end_byte - outer.start_byte].decode(errors="replace"))


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


@functools.cache
@needs_packages("Judging a shell command", "tree-sitter tree-sitter-bash")
def _parser() -> Parser:
    import tree_sitter_bash
    from tree_sitter import Language, Parser

    return Parser(Language(tree_sitter_bash.language()))
