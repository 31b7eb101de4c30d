"""Tools that read and change single files."""

import os
from collections.abc import Callable
from typing import Annotated, BinaryIO, TypeVar

from pydantic import Field

from perdure.kernel import ImageBlock, ToolContext, ToolError, ToolOutput, define_tool
from perdure.kernel.internal import image_type_of
from perdure.tools.folder import Folder
from perdure.tools.permissions import PathRules
from perdure.tools.session_folder import in_thread, lock_for
from perdure.tools.text_edits import edited, overwritten
from perdure.tools.text_files import SAMPLE_BYTES, doubt_about
from perdure.tools.text_lines import Lines
from perdure.tools.workspace import workspace_of, workspace_path

OUTPUT_CHARS_MAX = 30_000
_LINE_CHARS_MAX = 2_000
_EDITED_BYTES_MAX = 16_000_000
_IMAGE_BYTES_MAX = 3_750_000  # In base64 that is 5 MB, the most that Anthropic takes.

_T = TypeVar("_T")

reading_tool = define_tool(retry_safe=True, paths="path")
_changing_tool = define_tool(paths="path")


@reading_tool
async def read_file(
    ctx: ToolContext,
    path: str,
    offset: Annotated[int, Field(ge=0)] = 1,
    limit: Annotated[int, Field(ge=1)] = 2000,
    column: Annotated[int, Field(ge=0)] | None = None,
    encoding: str | None = None,
) -> str | ToolOutput:
    """Read a text file, or see an image.

    Args:
        offset: First line to read.
        limit: Number of lines.
        column: Only to read on in a line that was cut.
        encoding: Only if the text looks garbled.
    """

    def read(folder: Folder) -> str | ToolOutput:
        with folder.open(folder.resolve(path)) as file:
            if shown := _as_image(file, path):
                return shown
            if (lines := Lines(file, encoding)).is_binary:
                return f"[{path} is a binary file of {os.fstat(file.fileno()).st_size:,} bytes.]"
            page = _page(lines, max(offset, 1), limit, max(column or 1, 1))
        if doubt := doubt_about(page, lines.encoding):
            page += "\n" * (not page.endswith("\n")) + f"[{doubt} If it looks wrong, name another encoding.]"
        return page

    return await in_folder(ctx, path, read, changes=False)


@_changing_tool
async def write_file(ctx: ToolContext, path: str, content: str, encoding: str | None = None) -> str:
    """Create a file, or replace all its content.

    Args:
        encoding: Only for a file that is not UTF-8.
    """

    def write(folder: Folder) -> str:
        target = folder.resolve(path)
        old = folder.read(target, _EDITED_BYTES_MAX) if folder.stat(target) else b""
        data = overwritten(old, content, encoding)
        folder.write(target, data)
        return f"Wrote {len(data):,} bytes to {path}."

    return await in_folder(ctx, path, write, changes=True)


@_changing_tool
async def edit_file(
    ctx: ToolContext, path: str, old: str, new: str, replace_all: bool = False, encoding: str | None = None
) -> str:
    """Replace the exact text `old` by `new` in a file. It must occur once, unless `replace_all`.

    Args:
        encoding: Only for a file that is not UTF-8.
    """

    def edit(folder: Folder) -> str:
        target = folder.resolve(path)
        if len(data := folder.read(target, _EDITED_BYTES_MAX + 1)) > _EDITED_BYTES_MAX:
            raise ToolError(f"{path} is over {_EDITED_BYTES_MAX:,} bytes, so it cannot be edited.")
        data, count = edited(data, old, new, replace_all, encoding)
        folder.write(target, data)
        return f"Replaced {count} occurrence{'s' * (count > 1)} in {path}."

    return await in_folder(ctx, path, edit, changes=True)


@_changing_tool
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
    work: Callable[[Folder], _T],
    *,
    changes: bool,
    find: Callable[[Folder, str], str] = Folder.resolve,
) -> _T:
    root = await workspace_path(ctx, changes=changes)
    hidden, rules = workspace_of(ctx).hidden, PathRules(ctx)

    def checked() -> _T:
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


def _as_image(file: BinaryIO, path: str) -> ToolOutput | None:
    start = file.read(SAMPLE_BYTES)
    file.seek(0)
    if not (media_type := image_type_of(start)) or b"\0" not in start:  # A text may begin with "GIF8".
        return None
    if len(data := file.read(_IMAGE_BYTES_MAX + 1)) > _IMAGE_BYTES_MAX:
        raise ToolError(f"{path} is an image of over {_IMAGE_BYTES_MAX:,} bytes, which is too large to show.")
    return ToolOutput(f"[{path} is an image of {len(data):,} bytes.]", images=(ImageBlock(media_type, data),))


def _page(lines: Lines, offset: int, limit: int, column: int) -> str:
    page: list[str] = []
    chars = 0
    lines.skip(offset - 1)
    # Whoever reads on in a long line wants much of it at once.
    while line := lines.read(OUTPUT_CHARS_MAX if column > 1 else _LINE_CHARS_MAX, skipped_chars=column - 1):
        if len(page) == limit or chars >= OUTPUT_CHARS_MAX:
            return "".join(page) + f"[More follows: read on with offset={lines.number}.]"
        text = line.text
        if line.cut_chars:
            place = f"offset={lines.number}, column={column + len(text)}"
            text += f"[{line.cut_chars:,} more characters on this line: read on with {place}.]"
        page.append(text + line.end)
        chars, column = chars + len(page[-1]), 1
    if not lines.number:
        return "[The file is empty.]"
    return "".join(page) or f"[The file ends at line {lines.number}.]"
