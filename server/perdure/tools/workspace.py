"""The folder that a session's tools work in."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from perdure import kernel
from perdure.kernel.internal import attachments_due, describe
from perdure.machine import cache_dir
from perdure.tools.changes import Index, as_events, follow, last_changes, named
from perdure.tools.session_folder import ReadLog, SessionFolder, in_thread
from perdure.tools.setup import Setup

_PAGE_EVENTS = 128


class WorkspaceError(kernel.AgentError):
    """The session's folder could not be set up or restored."""


class Workspace(kernel.Middleware):
    """Gives each session a folder, and records in the log what its tools change there.

    The folder is `root/<tenant>/<session>`, made on first use as a copy of `template` if there is one,
    and restored from the log where it is missing or out of date. Or it is `folder`, which all sessions
    share and which is never restored. `root` is in the user's cache unless given. The `hidden` files
    are not copied, not recorded, and closed to the file tools. Documents that come with an input are
    put in a session's own folder, and never in a shared one.

    `setup` makes each new folder ready. With `copies_parent`, a subagent's own folder starts with the
    files that its parent's log had when it delegated.
    """

    def __init__(
        self,
        root: Path | str | None = None,
        *,
        template: Path | str | None = None,
        folder: Path | str | None = None,
        hidden: Iterable[Path | str] = (),
        setup: Setup | None = None,
        copies_parent: bool = False,
    ) -> None:
        if setup and folder:
            raise ValueError("a set-up command is for a session's own folder, not one that sessions share")
        self.setup, self.copies_parent = setup, copies_parent
        if template and folder:
            raise ValueError("a workspace is a copy of a template or a named folder, not both")
        self.root = _absolute(root or cache_dir() / "workspaces")
        self.template = _absolute(template) if template else None
        self.folder = _absolute(folder) if folder else None
        # A link is hidden as well as its target, or it could be replaced.
        links = [_absolute(path.parent) / path.name for path in map(Path, hidden)]
        self.hidden = tuple(dict.fromkeys([*links, *map(_absolute, links)]))
        if (given := self.template or self.folder) and not given.is_dir():
            raise ValueError(f"the workspace {'template' if template else 'folder'} {given} is not a folder")
        if given and self.root.is_relative_to(given):
            raise ValueError(
                f"{given} contains {self.root}, where sessions' files are kept: move one of them"
            )
        self._changing: set[object] = set()  # The jobs of the calls that may have changed files.

    @property
    def keeps_documents(self) -> bool:
        return self.folder is None

    async def before_agent(self, ctx: kernel.TurnContext) -> None:
        if self.setup and not is_replay(ctx):  # So that no model is paid for work that cannot be done.
            await self.enter(ctx, changes=False)

    async def wrap_tool_call(self, ctx: kernel.ToolContext, next: kernel.NextToolCall) -> kernel.ToolOutput:
        try:
            return await next()
        finally:
            if ctx.effect in self._changing:
                self._changing.remove(ctx.effect)
                await self._record_changes(ctx)

    def path(self, tenant: str, session: str) -> Path:
        """Where a session's files are, or would be."""
        return self._of(tenant, session).path

    async def prepare(self, tenant: str, session: str, events: Sequence[kernel.StoredEvent]) -> Path:
        """Make the folder or bring it up to date, as a tool's use would, given the session's whole log.

        `scan` then finds a template's files, if they are new. Raises `ToolError` if the log lacks a file.
        """

        async def read_log(since_seq: int, limit: int) -> Sequence[kernel.StoredEvent]:
            return events[since_seq : since_seq + limit]

        home = self._of(tenant, session)
        async with home.lock:
            await _catch_up(home, read_log)
        return home.path

    async def restore(self, tenant: str, session: str, events: Sequence[kernel.StoredEvent]) -> list[str]:
        """Make the session's own folder match `events`, and return the paths that were not recorded.

        Those, and ignored files, are left as they are. Afterwards, record what `scan` finds against the
        session's whole log. For a fork, `events` may end with its `Forked`.
        """
        if self.folder:
            raise ValueError(f"{self.folder} is not the session's own folder, so it is never restored")
        home = self._of(tenant, session)
        source = events[:-1] if events and isinstance(events[-1], kernel.Forked) else events
        async with home.lock:
            wanted = last_changes(source)
            if self.setup and not wanted:  # No event holds what it made, so it has to run again.
                await in_thread(home.remove)
            if await home.make() and not wanted:
                return []
            return await in_thread(lambda: home.restore(wanted))

    async def scan(
        self, tenant: str, session: str, events: Sequence[kernel.StoredEvent]
    ) -> tuple[kernel.FileChange, ...]:
        """How the folder differs from the log, for the caller to record. Nothing, if it is not here."""
        home = self._of(tenant, session)
        async with home.lock:
            return await in_thread(lambda: home.compare(events))

    async def put(
        self, tenant: str, session: str, files: Mapping[str, bytes]
    ) -> tuple[kernel.FileChange, ...]:
        """Write files, and return them for the caller to record. A bad path raises `ValueError`."""
        home = self._of(tenant, session)
        async with home.lock:
            try:
                await home.make()
                return await in_thread(lambda: home.put(files))
            except (kernel.ToolError, NotADirectoryError, IsADirectoryError) as error:
                raise ValueError(str(error)) from error

    async def remove(self, tenant: str, session: str) -> None:
        """Delete what this machine keeps for a session. A named folder stays."""
        home = self._of(tenant, session)
        async with home.lock:
            await in_thread(home.remove)

    def _of(self, tenant: str, session: str) -> SessionFolder:
        return SessionFolder(self.root, tenant, session, self.template, self.folder, self.hidden, self.setup)

    async def enter(self, ctx: kernel.Context, changes: bool) -> Path:
        """`workspace_path`, for a tool or a hook. If the folder cannot be made ready, the run ends."""
        if self.folder and not changes:
            return self.folder
        home = self._of(ctx.tenant, ctx.session_id)
        async with home.lock:
            await ctx.commit()  # What a parallel call recorded must be in the log that is read next.
            try:
                index = await _catch_up(home, ctx.read_log)
            except kernel.ToolError as error:
                if not isinstance(ctx, kernel.ToolContext):  # A hook's exception ends the run by itself.
                    raise WorkspaceError(str(error)) from None
                ctx.record(kernel.ErrorEvent(str(error), WorkspaceError.__name__))
                raise
            if not index.has_baseline:
                if self.copies_parent and not (self.folder or index.logged):
                    await _copy_parent(ctx, home)
                found = await in_thread(lambda: home.scan(index))
                ctx.record(*as_events(found, baseline=True, shared=bool(self.folder)))
                await ctx.commit()
                index.has_baseline = True
                await in_thread(lambda: home.save(index))
            if self.keeps_documents:
                await _put_documents(ctx, home)
        if changes and not ctx.effect.closed:
            self._changing.add(ctx.effect)
        return home.path

    async def _record_changes(self, ctx: kernel.ToolContext) -> None:
        if ctx.effect.closed:
            return
        home = self._of(ctx.tenant, ctx.session_id)
        try:
            async with home.lock:
                await ctx.commit()
                index = await _catch_up(home, ctx.read_log)
                ctx.record(*as_events(await in_thread(lambda: home.scan(index)), shared=bool(self.folder)))
        except Exception as error:  # The call's result must stand. The next scan finds its changes.
            ctx.warn(f"Changes to the workspace were not recorded: {describe(error)}", "workspace")


async def workspace_path(ctx: kernel.ToolContext, *, changes: bool = True) -> Path:
    """The calling session's folder, up to date. What the call `changes` there is recorded when it ends."""
    return await workspace_of(ctx).enter(ctx, changes)


def workspace_of(ctx: kernel.Context) -> Workspace:
    for layer in ctx.plan.middleware:
        if isinstance(layer, Workspace):
            return layer
    user = ctx.call.name if isinstance(ctx, kernel.ToolContext) else "A hook"
    raise kernel.ToolError(f"{user} needs a workspace: add Workspace() to the agent's middleware.")


def is_replay(ctx: kernel.Context) -> bool:
    """Whether the session's tools answer from a recording, so that it needs no folder."""
    return bool(ctx.state.created and ctx.state.created.recording)


async def _copy_parent(ctx: kernel.Context, home: SessionFolder) -> None:
    if not (ctx.state.created and ctx.state.created.ancestors):
        return
    parent, seq, files = ctx.state.created.ancestors[-1], 0, dict[str, kernel.FileChange]()
    while page := await ctx.effect.read_log(seq, _PAGE_EVENTS, parent):
        for event in page:
            if isinstance(event, kernel.SubagentStarted) and event.session == ctx.session_id:
                if files:
                    unrecorded = await in_thread(lambda: home.restore(files))
                    if unrecorded:
                        ctx.warn(f"The parent's log lacks the content of {named(unrecorded)}.", "workspace")
                return
            follow(files, event)
        seq = page[-1].seq


async def _put_documents(ctx: kernel.Context, home: SessionFolder) -> None:
    """Only now, so that a session whose tools need no files has no folder, and its log no second copy."""
    for seq, path in attachments_due(ctx.state):
        (event,) = await ctx.read_log(seq - 1, 1)
        assert isinstance(event, kernel.MessageEvent | kernel.Steer)
        files = {it.path: it.data for it in event.message.documents if it.path == path}
        try:
            changes = await in_thread(functools.partial(home.put, files))
        except (kernel.ToolError, OSError) as error:  # Tools must still work, to clear what is in the way.
            ctx.warn(f"{path} could not be put in the workspace: {describe(error)}", "workspace")
            continue
        ctx.record(*as_events(changes, baseline=True))
        await ctx.commit()


async def _catch_up(home: SessionFolder, read_log: ReadLog) -> Index:
    index, lacking = await home.catch_up(read_log)
    if lacking:
        raise kernel.ToolError(
            f"The workspace cannot be restored on this machine: "
            f"the log lacks the content of {named(lacking)}. "
            f"Copy what is missing into {home.path}, or rewind the session and restore its files."
        )
    return index


def _absolute(path: Path | str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))
