"""Markdown files that begin with a YAML header, as people write them."""

import re
from pathlib import Path

from perdure.kernel.internal import clean_text, shorten
from perdure.tools.text_files import is_binary, read_config_text

FILE_BYTES_MAX = 256_000
_DESCRIPTION_CHARS_MAX = 4_000
_HEADER = re.compile(r"\s*---[^\S\n]*\n(.*?)^(?:---|\.\.\.)[^\S\n]*$\n?(.*)", re.DOTALL | re.MULTILINE)
_LIKE_A_HEADER = re.compile(r"\A\s*---|^\s*(?:name|description|disable.?model.?invocation)\s*:", re.I | re.M)
_ENTRY = re.compile(r"^(?!name:)([\w-]+):[ \t]*(\S.*(?:\n[ \t]+\S.*)*)", re.MULTILINE)


def read_text(file: Path) -> tuple[str, list[str]]:
    """The file's text, and any warning about it. Raises `OSError` or `ValueError`."""
    if not file.is_file():
        raise ValueError(f"{file.name} is not a file")
    if file.stat().st_size > FILE_BYTES_MAX:
        raise ValueError(f"{file.name} is over {FILE_BYTES_MAX:,} bytes. Move some of it to other files")
    text, doubt = read_config_text(file.read_bytes())
    if is_binary(text):
        raise ValueError(f"{file.name} is not text. Save it as UTF-8")
    return text, [f"{doubt} Save it as UTF-8."] if doubt else []


def split_header(text: str) -> tuple[dict[str, object], str]:
    """The header, with its keys in the form `max-turns`, and the body. Raises `ValueError`."""
    if parts := _HEADER.match(text):
        return parse_header(parts[1].replace("\N{NO-BREAK SPACE}", " ")), parts[2].strip()
    if _LIKE_A_HEADER.search(text):
        raise ValueError("it must begin with `name` and `description` between two lines of ---")
    return {}, text.strip()


def parse_header(text: str, what: str = "its header") -> dict[str, object]:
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


def text_field(header: dict[str, object], key: str) -> str:
    if not isinstance(value := header.get(key, ""), str):
        raise ValueError(f"its `{key}` must be text. Put it in quotes")
    return clean_text(" ".join(value.split()))


def short_description(description: str, warnings: list[str]) -> str:
    """As much of it as goes into a prompt. A cut is added to `warnings`."""
    if len(description) > _DESCRIPTION_CHARS_MAX:
        warnings.append(f"Its description is cut at {_DESCRIPTION_CHARS_MAX:,} characters.")
    return shorten(description, _DESCRIPTION_CHARS_MAX)
