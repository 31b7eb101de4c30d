"""Reading one `SKILL.md`, as the hosts that share the format write it."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from perdure.tools.definitions.front_matter import (
    parse_header,
    read_text,
    short_description,
    split_header,
    text_field,
)

_NO = ("false", "no", "off", "0")
_FOR_PEOPLE = "disable-model-invocation"
# Other hosts confine a skill by these. Here only the agent's own rules do.
_NOT_ENFORCED = ("allowed-tools", "disallowed-tools", "tools", "hooks", "context", "paths")


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    body: str
    file: Path
    warnings: tuple[str, ...]


def read_skill(file: Path) -> Skill:
    """Raises `OSError`, or `ValueError` with the reason why the skill cannot be offered to a model."""
    text, warnings = read_text(file)
    header, body = split_header(text)
    _check_model_may_load(header, file.parent)
    if unheeded := [key for key in _NOT_ENFORCED if header.get(key)]:
        warnings.append(f"Only the agent's own rules apply, not the skill's `{'`, `'.join(unheeded)}`.")
    if not (description := text_field(header, "description")):
        if not (description := _first_paragraph(body)):
            raise ValueError("it has no `description`, and no text")
        near = difflib.get_close_matches("description", header.keys() - {"description"}, n=1)
        hint = f" Is `{near[0]}` meant to be it?" if near else ""
        warnings.append(f"It has no `description`, so its first paragraph stands in.{hint}")
    description = short_description(description, warnings)
    return Skill(
        text_field(header, "name") or file.parent.name,
        description,
        body.replace("${CLAUDE_SKILL_DIR}", str(file.parent)),
        file,
        tuple(warnings),
    )


def _check_model_may_load(header: dict[str, object], folder: Path) -> None:
    """A misspelt key or an unclear value counts as a restriction too."""
    for key in difflib.get_close_matches(_FOR_PEOPLE, header, cutoff=0.85):
        if str(header[key]).lower() not in _NO:
            raise ValueError(f"`{key}` keeps it from models")
    if (codex := folder / "agents" / "openai.yaml").exists():
        policy = parse_header(read_text(codex)[0], "agents/openai.yaml").get("policy")
        if isinstance(policy, dict) and str(policy.get("allow_implicit_invocation")).lower() in _NO:
            raise ValueError("`allow_implicit_invocation` in agents/openai.yaml keeps it from models")


def _first_paragraph(body: str) -> str:
    return " ".join(re.split(r"\n\s*\n", body, maxsplit=1)[0].lstrip("#").split())
