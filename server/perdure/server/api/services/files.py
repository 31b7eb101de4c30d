"""FileService: what a session's agent has made."""

import asyncio
import os
from collections.abc import AsyncGenerator

from perdure.kernel import RefusedError
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.api.workspace_files import Listing, read_content, read_listing, read_patch
from perdure.v1 import files_pb2 as pb
from perdure.wire import to_proto

_PAGE_FILES = 1_000
_GLOBS_MAX, _GLOB_CHARS_MAX = 100, 1_000


class FileService(Service):
    @rpc("view")
    async def list_files(self, request: pb.ListFilesRequest, call: Call) -> pb.ListFilesResponse:
        if request.all and call.caller.only_chats:
            raise RefusedError("forbidden", "the role 'chat' may list only the files that the agent made")
        listing = await self._listing(request.session, call)
        files = [
            file
            for path, file in sorted(listing.files.items())
            if path > request.after_path and (request.all or file.origin == "agent")
        ]
        return pb.ListFilesResponse(
            files=[to_proto(file, pb.File) for file in files[:_PAGE_FILES]],
            has_more=len(files) > _PAGE_FILES,
            incomplete=listing.incomplete,
        )

    @rpc("view")
    async def read_file(
        self, request: pb.ReadFileRequest, call: Call
    ) -> AsyncGenerator[pb.ReadFileResponse, None]:
        key = call.key(request.session)
        if not (file := (await self._listing(request.session, call)).files.get(request.path)):
            problem = f"session {request.session!r} has no file {request.path!r:.200}"
            raise RefusedError("not_found", f"{problem}; `perdure files` lists them")
        async with self.in_chunks(lambda: read_content(self.database, key, file), call) as pieces:
            async for chunk in pieces:
                yield pb.ReadFileResponse(chunk=chunk)

    @rpc("view")
    async def read_patch(
        self, request: pb.ReadPatchRequest, call: Call
    ) -> AsyncGenerator[pb.ReadPatchResponse, None]:
        if len(request.exclude) > _GLOBS_MAX or any(len(it) > _GLOB_CHARS_MAX for it in request.exclude):
            raise RefusedError("limit", f"exclude takes {_GLOBS_MAX} globs of {_GLOB_CHARS_MAX} characters")
        await self.existing(key := call.key(request.session))
        async with self.in_chunks(lambda: read_patch(self.database, key, request.exclude), call) as pieces:
            async for chunk in pieces:
                yield pb.ReadPatchResponse(chunk=chunk)

    async def _listing(self, session: str, call: Call) -> Listing:
        """The files that this caller reaches."""
        agent = (await self.existing(key := call.key(session))).agent
        listing = await read_listing(self.database, key)
        if call.caller.only_chats:
            own = [p for p, it in listing.files.items() if it.origin == "agent" and p not in listing.not_own]
            own = await self._outside_template(agent, own)
            listing.files = {path: listing.files[path] for path in own}
        return listing

    async def _outside_template(self, agent: str, paths: list[str]) -> list[str]:
        """A template's ignored file is first logged when it stops being ignored, as if it were new."""
        if agent not in self.agents.names:
            raise RefusedError("state", "this session's agent is not available, so neither are its files")
        if (template := self.agents.workspace(agent).template) is None:
            return paths
        return await asyncio.to_thread(lambda: [it for it in paths if not os.path.lexists(template / it)])
