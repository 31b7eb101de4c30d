"""Reading one subagent's definition, as Claude Code and lite-agent write it."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from perdure.kernel.internal import clean_text, shorten
from perdure.tools.definitions.front_matter import read_text, short_description, split_header, text_field

_NAME = re.compile(r"\w[\w .-]{0,63}")
_TOOL = re.compile(r"[\w.*-]+")
# Claude Code's own files run a description on over lines of dialogue, which is not YAML.
_LONG_DESCRIPTION = re.compile(
    r"^description:(.*(?:\n(?!---|(?!(?i:context|user|assistant|examples?):)[\w-]+:).*)*)", re.MULTILINE
)
_INDENTED_LIMIT = re.compile(r"^[^\S\n]+((?:(?:dis)?allowed.?)?tools|permission.?mode):", re.I | re.MULTILINE)
_OUR_NAMES = {
    "read": "read_file",
    "write": "write_file",
    "edit": "edit_file",
    "multiedit": "edit_file",
    "glob": "glob",
    "ls": "glob",
    "grep": "grep",
    "bash": "bash",
    "bashoutput": "bash_output",
    "killbash": "bash_stop",
    "killshell": "bash_stop",
    "todowrite": "task_list",
    "askuserquestion": "ask_user",
    "skill": "load_skill",
}
_LIMITS = ("tools", "allowed-tools", "disallowed-tools", "max-turns", "permission-mode", "hooks", "disabled")
_KNOWN = {*_LIMITS, "name", "description", "model", "color"}


@dataclass(frozen=True, slots=True)
class Subagent:
    """Tools are globs, in our names. With `tools` as `None` it has all of its parent's."""

    name: str
    description: str
    prompt: str
    tools: tuple[str, ...] | None
    disallowed_tools: tuple[str, ...]
    model: str
    max_turns: int | None
    warnings: tuple[str, ...]


def read_subagent(file: Path) -> Subagent | None:
    """`None` for a file with no header, such as a README. Raises `OSError` or `ValueError`."""
    text, warnings = read_text(file)
    try:
        header, body = split_header(text)
    except ValueError:
        header, body = split_header(_LONG_DESCRIPTION.sub(_as_block, text, count=1))
    if not header:
        return None
    _check_limits_can_hold(header)
    if stray := _INDENTED_LIMIT.search(text.rstrip().removesuffix(body)):
        raise ValueError(f"`{stray[1]}` must begin its line, or it would set no limit")
    if not _NAME.fullmatch(name := text_field(header, "name") or file.stem):
        raise ValueError("its `name` must be up to 64 letters, digits, spaces, `.`, `_` or `-`")
    if not (description := text_field(header, "description")):
        raise ValueError("it has no `description`, which tells the parent when to use it")
    if (turns := text_field(header, "max-turns")) and not re.fullmatch(r"[1-9][0-9]{0,8}", turns):
        raise ValueError("its `maxTurns` must be a whole number above 0")
    unheeded = sorted(header.keys() - _KNOWN)
    unheeded += ["permission-mode"] * (text_field(header, "permission-mode") not in ("", "default"))
    if unheeded:
        warnings.append(f"These keys have no effect: `{'`, `'.join(unheeded)}`.")
    description = short_description(description, warnings)
    return Subagent(
        name,
        description,
        clean_text(body),
        _tools(header, "tools" if header.get("tools", "") != "" else "allowed-tools"),
        _tools(header, "disallowed-tools") or (),
        text_field(header, "model"),
        int(turns) if turns else None,
        tuple(warnings),
    )


def _as_block(description: re.Match[str]) -> str:
    return f"description: >-\n {' '.join(description[1].split())}"


def _check_limits_can_hold(header: dict[str, object]) -> None:
    """A subagent never runs with more freedom than its author meant it to have."""
    for key in header.keys() - _KNOWN:
        if near := difflib.get_close_matches(key, _LIMITS, n=1, cutoff=0.8):
            raise ValueError(f"it has the unknown key `{key}`. Is that meant to be `{near[0]}`?")
    if header.get("hooks") or text_field(header, "permission-mode").lower() == "plan":
        limit = "`hooks`" if header.get("hooks") else "`permissionMode: plan`"
        raise ValueError(f"{limit} cannot be enforced. Limit its `tools`, or give its parent a rule")
    if text_field(header, "disabled").lower() not in ("", "false", "no"):
        raise ValueError("it is `disabled`")


def _tools(header: dict[str, object], key: str) -> tuple[str, ...] | None:
    if (value := header.get(key, "")) == "":
        return None
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise ValueError(f"its `{key}` must be a list, or names with commas between")
    names: list[str] = []
    for name in " ".join(items).replace(",", " ").split():
        if not _TOOL.fullmatch(name):
            raise ValueError(
                f"{shorten(name, 60)!r} in its `{key}` is not a tool's name. "
                "To limit a tool's arguments, give its parent a rule"
            )
        if name.startswith("mcp__"):
            server, _, tool = name.removeprefix("mcp__").partition("__")
            names.append(f"{server}.{tool or '*'}")
        else:
            names.append(_OUR_NAMES.get(name.lower(), name))
        if key == "disallowed-tools":  # The parent may have a tool of that very name.
            names += [name] * (name in _OUR_NAMES) + ["delete_file"] * (name.lower() == "write")
    return tuple(dict.fromkeys(names))
