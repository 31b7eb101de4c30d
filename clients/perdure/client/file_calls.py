"""The client's calls for the files in a session's workspace."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from perdure.client.connection import Connection, build
from perdure.client.reads import read_chunks
from perdure.v1 import files_pb2
from perdure.wire import from_proto


@dataclass(frozen=True, slots=True)
class File:
    """A file as event `seq` left it. Unless it is `recorded`, the log lacks its content and its `size`."""

    path: str
    size: int
    origin: Literal["agent", "input", "given"]
    seq: int
    time: float
    recorded: bool


@dataclass(frozen=True, slots=True)
class FileList:
    """Files in the order of their paths. It is `incomplete` if the log does not record them all."""

    items: tuple[File, ...]
    incomplete: bool = False


class FileCalls:
    _connection: Connection

    async def files(self, session: str, *, all: bool = False) -> FileList:
        """The files that the agent wrote. With `all`, also a template's and those that came with input."""
        request = build(files_pb2.ListFilesRequest, session=session, all=all)
        files: list[File] = []
        while True:
            page = await self._connection.call(lambda to: to.files.ListFiles, request)
            files += [from_proto(file, File) for file in page.files]
            if not page.has_more:
                return FileList(tuple(files), page.incomplete)
            request.after_path = files[-1].path

    async def read_file(self, session: str, path: str) -> bytes:
        """The content of a file that `files` lists."""
        request = build(files_pb2.ReadFileRequest, session=session, path=path)
        return await read_chunks(
            self._connection, lambda to: to.files.ReadFile(request, metadata=to.metadata())
        )

    async def patch(self, session: str, *, exclude: Iterable[str] | str = ()) -> bytes:
        """The agent's changes, for `git apply`, less the paths that match a glob in `exclude`."""
        globs = [exclude] if isinstance(exclude, str) else list(exclude)
        request = build(files_pb2.ReadPatchRequest, session=session, exclude=globs)
        return await read_chunks(
            self._connection, lambda to: to.files.ReadPatch(request, metadata=to.metadata())
        )
