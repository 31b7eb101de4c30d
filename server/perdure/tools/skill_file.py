"""Reading one `SKILL.md`, as the hosts that share the format write it."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from perdure.kernel.internal import clean_text, shorten
from perdure.tools.text_files import is_binary, read_config_text

FILE_BYTES_MAX = 256_000
_DESCRIPTION_CHARS_MAX = 4_000
_HEADER = re.compile(r"\s*---[^\S\n]*\n(.*?)^(?:---|\.\.\.)[^\S\n]*$\n?(.*)", re.DOTALL | re.MULTILINE)
_LIKE_A_HEADER = re.compile(r"\A\s*---|^\s*(?:name|description|disable.?model.?invocation)\s*:", re.I | re.M)
_ENTRY = re.compile(r"^(?!name:)([\w-]+):[ \t]*(\S.*(?:\n[ \t]+\S.*)*)", re.MULTILINE)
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
    text, doubt = _read(file)
    warnings = [f"{doubt} Save it as UTF-8."] if doubt else []
    if parts := _HEADER.match(text):
        header, body = _parse_header(parts[1].replace("\N{NO-BREAK SPACE}", " ")), parts[2].strip()
    elif _LIKE_A_HEADER.search(text):
        raise ValueError("it must begin with `name` and `description` between two lines of ---")
    else:
        header, body = {}, text.strip()
    _check_model_may_load(header, file.parent)
    if unheeded := [key for key in _NOT_ENFORCED if header.get(key)]:
        warnings.append(f"Only the agent's own rules apply, not the skill's `{'`, `'.join(unheeded)}`.")
    if not (description := _field(header, "description")):
        if not (description := _first_paragraph(body)):
            raise ValueError("it has no `description`, and no text")
        near = difflib.get_close_matches("description", header.keys() - {"description"}, n=1)
        hint = f" Is `{near[0]}` meant to be it?" if near else ""
        warnings.append(f"It has no `description`, so its first paragraph stands in.{hint}")
    if len(description) > _DESCRIPTION_CHARS_MAX:
        warnings.append(f"Its description is cut at {_DESCRIPTION_CHARS_MAX:,} characters.")
    return Skill(
        _field(header, "name") or file.parent.name,
        shorten(description, _DESCRIPTION_CHARS_MAX),
        body.replace("${CLAUDE_SKILL_DIR}", str(file.parent)),
        file,
        tuple(warnings),
    )


def _read(file: Path) -> tuple[str, str]:
    if not file.is_file():
        raise ValueError(f"{file.name} is not a file")
    if file.stat().st_size > FILE_BYTES_MAX:
        raise ValueError(f"{file.name} is over {FILE_BYTES_MAX:,} bytes. Move some of it to other files")
    text, doubt = read_config_text(file.read_bytes())
    if is_binary(text):
        raise ValueError(f"{file.name} is not text. Save it as UTF-8")
    return text, doubt


def _check_model_may_load(header: dict[str, object], folder: Path) -> None:
    """A misspelt key or an unclear value counts as a restriction too."""
    for key in difflib.get_close_matches(_FOR_PEOPLE, header, cutoff=0.85):
        if str(header[key]).lower() not in _NO:
            raise ValueError(f"`{key}` keeps it from models")
    if (codex := folder / "agents" / "openai.yaml").exists():
        policy = _parse_header(_read(codex)[0], "agents/openai.yaml").get("policy")
        if isinstance(policy, dict) and str(policy.get("allow_implicit_invocation")).lower() in _NO:
            raise ValueError("`allow_implicit_invocation` in agents/openai.yaml keeps it from models")


def _parse_header(text: str, what: str = "its header") -> dict[str, object]:
    try:
        header = _load_yaml(text)
    except ValueError as error:
        try:
            header = _load_yaml(_ENTRY.sub(_quoted_if_invalid, text))
        except ValueError:
            raise ValueError(f"{what} is not valid YAML: {error}") from None
    if not isinstance(header := header or {}, dict):
        raise ValueError(f"{what} must have lines of the form `key: value`")
    return {re.sub(r"_|(?<=[a-z])(?=[A-Z])", "-", key).lower(): value for key, value in header.items()}


def _quoted_if_invalid(entry: re.Match[str]) -> str:
    """People write `description: Use when: ...` and `argument-hint: [a] [b]`, which are not YAML."""
    try:
        _load_yaml(entry[0])
    except ValueError:
        return f"{entry[1]}: >-\n {' '.join(entry[2].split())}"
    return entry[0]


def _load_yaml(text: str) -> object:
    import yaml

    try:  # Every value stays text, and lines count as in the file.
        return yaml.load("\n" + text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())) from None


def _field(header: dict[str, object], key: str) -> str:
    if not isinstance(value := header.get(key, ""), str):
        raise ValueError(f"its `{key}` must be text. Put it in quotes")
    return clean_text(" ".join(value.split()))


def _first_paragraph(body: str) -> str:
    return " ".join(re.split(r"\n\s*\n", body, maxsplit=1)[0].lstrip("#").split())
