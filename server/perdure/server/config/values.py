"""The kinds of value in the config: secrets, paths, addresses and lists of names."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, SecretStr, ValidationInfo

from perdure.kernel.internal import checked_schema, parse_object
from perdure.machine import SetupError, is_loopback
from perdure.server.config.files import read_text
from perdure.server.config.mistakes import did_you_mean

ID_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:@-]{0,127}")
_NAME_CHARS_MAX = 128


class Table(BaseModel):
    """A table of the config file. It refuses unknown keys, and values of another type."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        defer_build=True,
    )


@dataclass
class Reading:
    """The context of a validation: where paths start from, and the files met so far."""

    folder: Path
    file: Path | None = None
    secret_files: list[Path] = field(default_factory=list)
    named_files: list[Path] = field(default_factory=list)


def _reading(info: ValidationInfo) -> Reading:
    return info.context if isinstance(info.context, Reading) else Reading(Path.cwd())


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not value or "\0" in str(value):
        raise ValueError("must be a path in quotes")
    # Not `resolve`, which raises on a loop of links.
    return Path(os.path.realpath(_reading(info).folder / os.path.expanduser(value)))


def _missing(path: Path, noun: str) -> ValueError:
    beside = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and path.parent.is_dir() else []
    return ValueError(f"there is no {noun} {path}.{did_you_mean(path.name, set(beside) - {path.name})}")


def _file(path: Path, info: ValidationInfo) -> Path:
    _reading(info).named_files.append(path)
    if not os.path.exists(path) or os.path.isdir(path):
        raise _missing(path, "file")
    return path


def _folder(path: Path) -> Path:
    if not os.path.isdir(path):
        raise _missing(path, "folder")
    return path


def _secret_file(path: Path, info: ValidationInfo) -> Path:
    _reading(info).secret_files.append(path)
    return path


def _text_of(value: object, info: ValidationInfo) -> str:
    path = _file(_path(value, info), info)
    try:
        text = read_text(path).strip()
    except SetupError as error:
        raise ValueError(str(error)) from None
    if not text:
        raise ValueError(f"the file {path} is empty")
    return text


def _secret(value: object, info: ValidationInfo) -> SecretStr:
    match value:
        case SecretStr():
            return value
        case str():
            return SecretStr(value)
        case {"env": str(name), **rest} if not rest:
            if not (text := os.environ.get(name, "").strip()):
                raise ValueError(_unset(name))
        case {"file": str(name), **rest} if not rest:
            text = _text_of(_secret_file(_path(name, info), info), info)
        case _:
            raise ValueError('must be { env = "NAME" }, { file = "path" } or text in quotes')
    return SecretStr(text)


def _schema(value: object, info: ValidationInfo) -> dict[str, Any]:
    if isinstance(value, dict):
        return parse_object(checked_schema(value))
    if not isinstance(value, str) or value.lstrip().startswith("{"):
        raise ValueError("must be a table, or the path of a JSON file")
    path = _file(_path(value, info), info)
    try:
        return parse_object(checked_schema(read_text(path)))
    except SetupError as error:
        raise ValueError(str(error)) from None
    except ValueError as error:
        raise ValueError(f"{path} is not a usable JSON Schema: {error}") from None


def _unset(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name):  # It may be the secret itself.
        return "env must be the name of an environment variable"
    hint = did_you_mean(name, (other for other in os.environ if other != name))
    return f"the variable {name} is not set, or is empty.{hint} Set it, or put it in .env beside this file"


def _address(value: str) -> str:
    match = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):([0-9]{1,5})", value)
    if not match or int(match[2]) > 65535:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:7437")
    return value


def _address_or_off(value: str) -> str:
    try:
        return value if value == "off" else _address(value)
    except ValueError as error:
        raise ValueError(f'{error}, or "off"') from None


def _url(value: str) -> str:
    try:
        url = urlsplit(value)
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not value.isprintable() or " " in value:
        raise ValueError("must be an http or https URL")
    return value


def is_on_loopback(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def _id(value: str) -> str:
    if not ID_PATTERN.fullmatch(value):
        raise ValueError("an id has 1 to 128 letters, digits and _.:@-, and starts with a letter or digit")
    return value


def _name(value: str) -> str:
    if not 0 < len(value) <= _NAME_CHARS_MAX or not value.isprintable() or value != value.strip():
        raise ValueError(f"a name has 1 to {_NAME_CHARS_MAX} printable characters and no space at its ends")
    return value


def _reference(value: str) -> str:
    module, _, attribute = value.partition(":")
    if module.endswith(".py") or not all(map(str.isidentifier, [*module.split("."), *attribute.split(".")])):
        raise ValueError('must be "module:attribute", such as "shop:refund" for refund in shop.py')
    return value


def _tool(value: str) -> str:
    if "/" in value:
        if not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,127}/[^/:]+", value, re.ASCII) or value.endswith(".py"):
            raise ValueError(
                'a pool\'s tools are written "POOL/*" or "POOL/NAME", and your own "module:attribute"'
            )
        return value
    return _reference(value) if ":" in value or "." in value else value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


OneOrMore = BeforeValidator(_listed)
Secret = Annotated[SecretStr, BeforeValidator(_secret)]
JsonSchema = Annotated[dict[str, Any], BeforeValidator(_schema)]
AnyPath = Annotated[Path, BeforeValidator(_path)]
File = Annotated[AnyPath, AfterValidator(_file)]
TextFile = Annotated[str, BeforeValidator(_text_of)]  # It is given as a path, and holds the text.
SecretFile = Annotated[File, AfterValidator(_secret_file)]
Folder = Annotated[AnyPath, AfterValidator(_folder)]
Address = Annotated[str, AfterValidator(_address)]
AddressOrOff = Annotated[str, AfterValidator(_address_or_off)]
Url = Annotated[str, AfterValidator(_url)]
Id = Annotated[str, AfterValidator(_id)]
Name = Annotated[str, AfterValidator(_name)]
Names = Annotated[list[Name], OneOrMore]
Reference = Annotated[str, AfterValidator(_reference)]
ToolReference = Annotated[str, AfterValidator(_tool)]
Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(gt=0)]
