"""`perdure files`, `fetch` and `patch`, and the files that `run` sends."""

import json
import mimetypes
import sys
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from cyclopts import Parameter

from perdure.cli.common import Json, SessionId, connect
from perdure.cli.display.output import ago, note, print_json, print_table, say
from perdure.cli.failures import CommandError
from perdure.kernel import DocumentBlock, ImageBlock
from perdure.kernel.internal import image_type_of, parse_object

_FILE_BYTES_MAX = 64 * 2**20  # No daemon takes a larger message.


async def files(session: SessionId, /, *, all: bool = False, json: Json = False) -> None:
    """List the files that a session's agent wrote.

    Args:
        all: Also list a template's files, and those that came with input.
    """
    async with connect() as client:
        listing = await client.files(session, all=all)
    if json:
        for file in listing.items:
            print_json(file)
    else:
        rows = [
            (f"{it.size:,}" if it.recorded else "not recorded", it.origin, ago(it.time), it.path)
            for it in listing.items
        ]
        empty = f"{session} has no files." if all else f"The agent has written no files in {session}."
        print_table(("bytes", "origin", "written", "path"), rows, empty=empty)
    if listing.incomplete:
        note("The workspace has more files than the log records, so some are missing.", "yellow")


async def fetch(
    session: SessionId, path: str, /, *, out: Annotated[str, Parameter(allow_leading_hyphen=True)] = ""
) -> None:
    """Save one of a session's files.

    Args:
        path: The file, as `perdure files` lists it.
        out: Where to save it, or `-` for standard output. By default it is saved here under its own name,
            unless that is taken.
    """
    if out == "-" and sys.stdout.isatty():
        raise CommandError("A file could hold codes that take over the terminal. Pipe it, or save it.")
    async with connect() as client:
        data = await client.read_file(session, path)
    if out == "-":
        sys.stdout.buffer.write(data)
        return
    target = Path(out or PurePosixPath(path).name)
    try:
        with target.open("wb" if out else "xb") as file:
            file.write(data)
    except FileExistsError:
        raise CommandError(f"{target} exists. Name a file with --out, which replaces it.") from None
    except OSError as error:
        raise CommandError(f"Cannot write {target}: {error.strerror}.") from None
    note(f"Saved {len(data):,} bytes as {target}.")


async def patch(session: SessionId, /, *, exclude: tuple[str, ...] = ()) -> None:
    """Print the agent's changes as a patch, for `git apply`.

    Args:
        exclude: A path or a glob to leave out. Give it once for each.
    """
    async with connect() as client:
        data = await client.patch(session, exclude=exclude)
    if not data:
        note(f"There are no changes in {session}.")
    elif sys.stdout.isatty():
        say(data.decode(errors="replace").removesuffix("\n"))
    else:
        sys.stdout.buffer.write(data)


def read_attachment(path: Path) -> ImageBlock | DocumentBlock:
    data = _read(path)
    if (image_type := image_type_of(data)) and b"\0" in data:  # A text may begin with "GIF8".
        return ImageBlock(image_type, data)
    return DocumentBlock(path.name, data, mimetypes.guess_type(path.name)[0] or "")


def read_schema(path: Path) -> dict[str, Any]:
    data = _read(path)
    try:
        return parse_object(data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        raise CommandError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except ValueError as error:
        raise CommandError(f"{path} is not a JSON Schema: {error}.") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(_FILE_BYTES_MAX + 1)
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > _FILE_BYTES_MAX:
        raise CommandError(f"{path} is over {_FILE_BYTES_MAX >> 20} MB, which is too large to send.")
    return data
