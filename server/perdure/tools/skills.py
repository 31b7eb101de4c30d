"""Skills: instructions that an agent loads when it needs them."""

import itertools
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from perdure.kernel import Tool, ToolError, define_tool
from perdure.tools.definitions.front_matter import FILE_BYTES_MAX
from perdure.tools.definitions.skill_file import Skill, read_skill
from perdure.tools.folder import Folder
from perdure.tools.text_files import is_binary, read_config_text

_FILES_LISTED_MAX = 100
_log = logging.getLogger(__name__)


class Skills:
    """The skills in `folders`, each of which holds a `SKILL.md`, or holds folders that do.

    Add `prompt` to the system prompt and `tool` to the tools. A skill that cannot be read is skipped, with a
    warning to Python's `logging`. A folder with no `SKILL.md` raises `ValueError`.
    """

    def __init__(self, folders: Iterable[Path | str] | Path | str) -> None:
        self._skills: dict[str, Skill] = {}
        for folder in [folders] if isinstance(folders, Path | str) else folders:
            for file in _skill_files(Path(folder).expanduser().resolve()):
                try:
                    self._add(read_skill(file))
                except (OSError, ValueError) as error:
                    _log.warning("%s is skipped: %s.", file, getattr(error, "strerror", error))
        self.tool: Tool = define_tool(self._load, name="load_skill", retry_safe=True)

    @property
    def prompt(self) -> str:
        """The skills' names and descriptions. Empty if there are none."""
        listed = [f"- {name}: {skill.description}" for name, skill in sorted(self._skills.items())]
        return "\n".join(
            ["When one of these skills fits the task, read it with load_skill first.", *listed]
        ) * bool(listed)

    def _add(self, skill: Skill) -> None:
        if (first := self._skills.setdefault(skill.name, skill)) != skill:
            raise ValueError(f"it and {first.file} are both named {skill.name!r}")
        for warning in skill.warnings:
            _log.warning("%s: %s", skill.file, warning)

    def _load(self, name: str, file: str = "") -> str:
        """Read a skill's instructions, or one of its files."""
        if not (skill := self._skills.get(name)):
            names = ", ".join(self._skills) or "none"
            raise ToolError(f"There is no skill named {name!r}. The skills are: {names}.")
        folder = Folder(skill.file.parent)
        if file in ("", skill.file.name):
            others = (path for path, _ in folder.walk() if path != skill.file.name)
            listed = ", ".join(itertools.islice(others, _FILES_LISTED_MAX))
            listed += ", and more that are not listed" * any(others)
            return skill.body + f"\n\n[Files that load_skill can read: {listed}]" * bool(listed)
        try:
            data = folder.read(folder.resolve(file), FILE_BYTES_MAX + 1)
        except (OSError, ValueError, ToolError):
            raise ToolError(f"The skill {name} has no file {file!r}.") from None
        text, doubt = read_config_text(data)
        if len(data) > FILE_BYTES_MAX or is_binary(text):
            raise ToolError(f"{file} is binary, or over {FILE_BYTES_MAX:,} bytes.")
        return f"{text}\n[{doubt}]" if doubt else text


def _skill_files(folder: Path) -> list[Path]:
    try:
        files = _skill_file_in(folder)
        for child in [] if files else sorted(folder.iterdir()):
            try:
                files += _skill_file_in(child) if child.is_dir() else []
            except OSError as error:
                _log.warning("%s is skipped: %s.", child, error.strerror)
    except OSError as error:
        raise ValueError(f"cannot read skills from {error.filename}: {error.strerror}") from None
    if not files:
        raise ValueError(f"there is no SKILL.md in {folder}, or in the folders directly inside it")
    return files


def _skill_file_in(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if name.lower() == "skill.md"][:1]
