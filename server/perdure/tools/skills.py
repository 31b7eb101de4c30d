"""Skills: instructions that an agent loads when it needs them."""

import difflib
import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from perdure.kernel import Tool, ToolError, define_tool
from perdure.kernel.text import clean_text
from perdure.tools.folder import Folder
from perdure.tools.text_files import read_config_text, sniff

_FILE_BYTES_MAX = 256_000
_DESCRIPTION_CHARS_MAX = 1_024
_FILES_LISTED_MAX = 100
_HEADER = re.compile(r"\s*---[^\S\n]*\n(.*?)^(?:---|\.\.\.)[^\S\n]*$\n?(.*)", re.DOTALL | re.MULTILINE)
_TEXT_WITH_COLON = re.compile(r"""^(description:[ \t]+)([^\s"'|>].*)$""", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class _Skill:
    name: str
    description: str
    body: str
    file: Path


class Skills:
    """The skills in `folders`, each of which holds a `SKILL.md`, or holds folders that do.

    Add `prompt` to the system prompt and `tool` to the tools. A faulty skill raises `ValueError` here.
    """

    def __init__(self, folders: Iterable[Path | str] | Path | str) -> None:
        self._skills: dict[str, _Skill] = {}
        for folder in [folders] if isinstance(folders, Path | str) else folders:
            for skill in map(_read_skill, _skill_files(Path(folder).expanduser().resolve())):
                if (first := self._skills.setdefault(skill.name, skill)) != skill:
                    raise ValueError(f"{first.file} and {skill.file} are both named {skill.name!r}")
        self.tool: Tool = define_tool(self._load, name="load_skill", retry_safe=True)

    @property
    def prompt(self) -> str:
        """The skills' names and descriptions. Empty if there are none."""
        listed = [f"- {name}: {skill.description}" for name, skill in sorted(self._skills.items())]
        return "\n".join(
            ["When one of these skills fits the task, read it with load_skill first.", *listed]
        ) * bool(listed)

    def _load(self, name: str, file: str = "") -> str:
        """Read a skill's instructions, or one of its files."""
        if not (skill := self._skills.get(name)):
            raise ToolError(f"There is no skill named {name!r}. The skills are: {', '.join(self._skills)}.")
        folder = Folder(skill.file.parent)
        if file in ("", skill.file.name):
            others = (path for path, _ in folder.walk() if path != skill.file.name)
            listed = ", ".join(itertools.islice(others, _FILES_LISTED_MAX))
            return skill.body + f"\n\n[Files that load_skill can read: {listed}]" * bool(listed)
        try:
            data = folder.read(folder.resolve(file), _FILE_BYTES_MAX + 1)
        except (OSError, ValueError, ToolError):
            raise ToolError(f"The skill {name} has no file {file!r}.") from None
        if len(data) > _FILE_BYTES_MAX or not sniff(data):
            raise ToolError(f"{file} is binary, or over {_FILE_BYTES_MAX:,} bytes.")
        return read_config_text(data)


def _skill_files(folder: Path) -> list[Path]:
    def inside(folder: Path) -> list[Path]:
        return [folder / name for name in sorted(os.listdir(folder)) if name.lower() == "skill.md"][:1]

    try:
        files = inside(folder) or [
            file for child in sorted(folder.iterdir()) if child.is_dir() for file in inside(child)
        ]
    except OSError as error:
        raise ValueError(f"cannot read skills from {error.filename}: {error.strerror}") from None
    if not files:
        raise ValueError(f"there is no SKILL.md in {folder}, or in the folders directly inside it")
    return files


def _read_skill(file: Path) -> _Skill:
    try:
        if file.stat().st_size > _FILE_BYTES_MAX:
            raise ValueError(f"it is over {_FILE_BYTES_MAX:,} bytes. Move some of it to other files")
        if not (parts := _HEADER.match(read_config_text(file.read_bytes()))):
            raise ValueError("it must begin with `name` and `description` between two lines of ---")
        header = _parse_header(parts[1].replace("\N{NO-BREAK SPACE}", " "))
        name = _field(header, "name") or file.parent.name
        if not (description := _field(header, "description")):
            near = difflib.get_close_matches("description", header.keys() - {"description"}, n=1)
            raise ValueError(
                "it has no `description`" + (f". Is `{near[0]}` meant to be it?" if near else "")
            )
        if len(description) > _DESCRIPTION_CHARS_MAX:
            raise ValueError(f"its `description` is over {_DESCRIPTION_CHARS_MAX:,} characters long")
    except (OSError, ValueError) as error:
        raise ValueError(f"{file}: {getattr(error, 'strerror', error)}") from None
    return _Skill(name, description, parts[2].strip(), file)


def _parse_header(text: str) -> dict[str, object]:
    import yaml

    def load(source: str) -> object:
        # Every value stays text, and lines count as in the file.
        return yaml.load("\n" + source, yaml.BaseLoader)

    try:
        header = load(text)
    except (yaml.YAMLError, RecursionError) as error:
        try:  # People write "description: Use when: ...", which is not YAML.
            header = load(_TEXT_WITH_COLON.sub(r"\1>-\n \2", text))
        except (yaml.YAMLError, RecursionError):
            raise ValueError(f"its header is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(header, dict):
        raise ValueError("its header must have lines such as `name: ...` and `description: ...`")
    return header


def _field(header: dict[str, object], key: str) -> str:
    if not isinstance(value := header.get(key, ""), str):
        raise ValueError(f"its `{key}` must be text. Put it in quotes")
    return clean_text(" ".join(value.split()))
