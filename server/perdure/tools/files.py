"""Tools that read and change single files."""

import io
import os
import time
from collections.abc import Callable, Iterator
from typing import Annotated, Any, BinaryIO, ParamSpec, TypeVar

from pydantic import Field

from perdure.kernel import ToolContext, ToolError
from perdure.kernel.tools import FunctionTool
from perdure.tools.folder import Folder
from perdure.tools.permissions import PathRules
from perdure.tools.session_folder import in_thread, lock_for
from perdure.tools.text_files import SNIFFED_BYTES, TextFormat, sniff
from perdure.tools.workspace import workspace_of, workspace_path

OUTPUT_CHARS_MAX = 30_000
_LINE_CHARS_MAX = 2_000
_EDITED_BYTES_MAX = 16_000_000
_READ_TIMEOUT_S = 20

_P = ParamSpec("_P")
_R = TypeVar("_R")


class PathTool(FunctionTool[_P, _R]):
    """Policies see its `path` in one spelling, so a rule for `src/*` does not match `src/../x`."""

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        input = super().validate(input)
        if "path" not in input:
            return input
        path = os.path.normpath(input["path"])
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        if os.path.isabs(path) or path.split("/")[0] == "..":
            raise ToolError(f"{input['path']} is outside the workspace, or not relative to it.")
        return input | {"path": path}


def reading_tool(function: Callable[_P, _R]) -> PathTool[_P, _R]:
    return PathTool(function, retry_safe=True)


@reading_tool
async def read_file(
    ctx: ToolContext,
    path: str,
    offset: Annotated[int, Field(ge=0)] = 1,
    limit: Annotated[int, Field(ge=1)] = 2000,
) -> str:
    """Read a text file.

    Args:
        offset: First line to read.
        limit: Number of lines.
    """

    def read(folder: Folder) -> str:
        with folder.open(folder.resolve(path)) as file:
            if (lines := lines_of(file, _LINE_CHARS_MAX)) is None:
                return f"[{path} is a binary file of {os.fstat(file.fileno()).st_size:,} bytes.]"
            return _page(lines, max(offset, 1), limit)

    return await in_folder(ctx, path, read, changes=False)


@PathTool
async def write_file(ctx: ToolContext, path: str, content: str) -> str:
    """Create a file, or replace all its content."""

    def write(folder: Folder) -> str:
        target, data = folder.resolve(path), content.encode()
        old = folder.read(target, _EDITED_BYTES_MAX) if folder.stat(target) else b""
        if old and (form := sniff(old)):
            text = form.with_line_ends(content) if b"\n" in old else content
            data = form.encode(text.removeprefix("\ufeff") if form.mark else text)
        folder.write(target, data)
        return f"Wrote {len(data):,} bytes to {path}."

    return await in_folder(ctx, path, write, changes=True)


@PathTool
async def edit_file(ctx: ToolContext, path: str, old: str, new: str, replace_all: bool = False) -> str:
    """Replace the exact text `old` by `new` in a file. It must occur once, unless `replace_all`."""

    def edit(folder: Folder) -> str:
        target = folder.resolve(path)
        data = folder.read(target, _EDITED_BYTES_MAX + 1)
        if len(data) > _EDITED_BYTES_MAX or not (form := sniff(data)):
            raise ToolError(f"{path} is binary or over {_EDITED_BYTES_MAX:,} bytes, so it cannot be edited.")
        text, count = _replaced(form.decode(data, "strict"), form, old, new, replace_all)
        folder.write(target, form.encode(text))
        return f"Replaced {count} occurrence{'s' * (count > 1)} in {path}."

    return await in_folder(ctx, path, edit, changes=True)


@PathTool
async def delete_file(ctx: ToolContext, path: str) -> str:
    """Delete a file."""

    def find(folder: Folder, path: str) -> str:
        above, name = os.path.split(path)
        return os.path.normpath(f"{folder.resolve(above)}/{name}")

    def delete(folder: Folder) -> str:
        folder.delete(find(folder, path))
        return f"Deleted {path}."

    return await in_folder(ctx, path, delete, changes=True, find=find)


async def in_folder(
    ctx: ToolContext,
    path: str,
    work: Callable[[Folder], str],
    *,
    changes: bool,
    find: Callable[[Folder, str], str] = Folder.resolve,
) -> str:
    root = await workspace_path(ctx, changes=changes)
    hidden, rules = workspace_of(ctx).hidden, PathRules(ctx)

    def checked() -> str:
        folder = Folder(root, hidden)
        rules.check_link(path, find(folder, path))
        return work(folder)

    try:
        if not changes:
            return await in_thread(checked)
        async with lock_for(root):  # Parallel edits of one file must not undo each other.
            return await in_thread(checked)
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from None


def lines_of(file: BinaryIO, chars_max: int) -> Iterator[str] | None:
    """A text file's lines, each cut at `chars_max`, read in bounded memory and time. None if it is binary."""
    if not (form := sniff(file.read(SNIFFED_BYTES))):
        return None
    file.seek(len(form.mark))
    return _cut_lines(io.TextIOWrapper(file, form.encoding, "replace"), chars_max)


def _cut_lines(text: io.TextIOWrapper, chars_max: int) -> Iterator[str]:
    deadline = time.monotonic() + _READ_TIMEOUT_S
    with text:
        while line := text.readline(chars_max):
            rest, cut_chars = line, 0
            while time.monotonic() < deadline and rest and not rest.endswith("\n"):
                rest = text.readline(SNIFFED_BYTES)
                cut_chars += len(rest.removesuffix("\n"))
            if time.monotonic() >= deadline:
                raise ToolError(f"The file is too large to read in {_READ_TIMEOUT_S} s.")
            if cut_chars:
                yield f"{line}[{cut_chars:,} more characters on this line]\n"
            else:
                yield line if rest is line else line + rest


def _page(lines: Iterator[str], offset: int, limit: int) -> str:
    page: list[str] = []
    number = chars = 0
    for number, line in enumerate(lines, 1):
        if len(page) == limit or chars >= OUTPUT_CHARS_MAX:
            return "".join(page) + f"[More follows: read on with offset={number}.]"
        if number >= offset:
            page.append(line)
            chars += len(line)
    return "".join(page) or (f"[The file ends at line {number}.]" if number else "[The file is empty.]")


def _replaced(text: str, form: TextFormat, old: str, new: str, replace_all: bool) -> tuple[str, int]:
    if not old:
        raise ToolError("`old` is empty. To write a whole file, use write_file.")
    # A file may mix line ends, and those outside the edit stay as they are.
    for style in (form, TextFormat(newline="\n"), TextFormat(newline="\r\n")):
        if count := text.count(style.with_line_ends(old)):
            if count > 1 and not replace_all:
                raise ToolError(
                    f"`old` occurs {count} times. Include more text around it, or set replace_all."
                )
            if len(text) + count * len(new) > 2 * _EDITED_BYTES_MAX:
                raise ToolError("The edit would make the file too large.")
            return text.replace(style.with_line_ends(old), style.with_line_ends(new)), count
    raise ToolError("`old` is not in the file. Read the file, and copy the text exactly.")
