"""The half of SessionService that changes a session: time travel, repair and deletion."""

from perdure.kernel import CompactionRequested, Hidden, Reconfigured, RefusedError, State, ToolError
from perdure.kernel.internal import Log, Session, fork_session, rewind_command
from perdure.server.api.checks import check_caps
from perdure.server.api.own_rewind import checked_as_own
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.sessions.hosted import Key
from perdure.server.sessions.runtime import no_such_session
from perdure.tools import Workspace, as_events
from perdure.v1 import sessions_pb2 as pb

_COPY_TIMEOUT_S = 600.0


class HistoryMethods(Service):
    @rpc("run", timeout_s=_COPY_TIMEOUT_S)
    async def fork(self, request: pb.ForkRequest, call: Call) -> pb.ForkResponse:
        source = call.key(request.session)
        # A command id is unique within one session only, so the source goes into the new id too.
        into = call.key_or_new(request.into, request.command_id and f"{source[1]}\0{request.command_id}")
        workspace = await self._workspace_to_restore(source) if request.restore_files else None
        log, command_id = self.log_of(call), call.command_id(request.command_id)
        head = await fork_session(log, source[1], request.at_seq, into[1], command_id=command_id, by=call.by)
        # The source may have been erased since it was read, along with its user.
        if not await log.head(source[1]) and (await self.existing(into)).user:
            await self.backend.eraser.erase(into)
            raise no_such_session(source[1])
        unrecorded = await self._restore(workspace, into, head, head, call) if workspace else []
        return pb.ForkResponse(session=into[1], unrecorded_files=unrecorded)

    @rpc("run", timeout_s=_COPY_TIMEOUT_S)
    async def rewind(self, request: pb.RewindRequest, call: Call) -> pb.RewindResponse:
        key, log = call.key(request.session), self.log_of(call)
        if call.caller.only_chats and (request.restore_files or not request.own_only):
            raise RefusedError(
                "forbidden", "the role 'chat' may take back only its own messages and plain replies"
            )
        workspace = await self._workspace_to_restore(key) if request.restore_files else None
        command_id = call.command_id(request.command_id)
        head = request.expected_head if request.HasField("expected_head") else None
        command = await rewind_command(
            log, key[1], request.to_seq, expected_head=head, command_id=command_id, by=call.by
        )
        if request.own_only:
            command = await checked_as_own(log, key[1], command)
        seq = await self.runtime.submit(key, command)
        unrecorded = await self._restore(workspace, key, request.to_seq, seq, call) if workspace else []
        return pb.RewindResponse(seq=seq, unrecorded_files=unrecorded)

    @rpc("run")
    async def hide(self, request: pb.HideRequest, call: Call) -> pb.HideResponse:
        return pb.HideResponse(seq=await self.submit(request, call, Log(Hidden(request.seq))))

    @rpc("run")
    async def compact(self, request: pb.CompactRequest, call: Call) -> pb.CompactResponse:
        command = Log(CompactionRequested(request.instructions))
        return pb.CompactResponse(seq=await self.submit(request, call, command))

    @rpc("view")  # Which other role it takes depends on what is being changed.
    async def reconfigure(self, request: pb.ReconfigureRequest, call: Call) -> pb.ReconfigureResponse:
        caps = {
            name: getattr(request, name) for name in ("max_tokens", "max_cost_usd") if request.HasField(name)
        }
        if caps:
            call.require("approve")
        if request.agent or request.model or not caps:
            call.require("run")
        if not (caps or request.agent or request.model):
            raise RefusedError("invalid", "name an agent, a model or a cap to change")
        check_caps(caps)
        if request.model:
            self.agents.model(request.model)
        self.require_agent(call, request.agent)
        event = Reconfigured(request.agent and self.agents.resolve(request.agent), request.model, **caps)

        def check_usable(session: Session) -> None:
            agent = event.agent or session.state.agent
            if (event.agent or event.model) and agent in self.agents.names:
                self.agents.agent_for(State(created=session.state.created, agent=agent, model=event.model))

        return pb.ReconfigureResponse(seq=await self.submit(request, call, Log(event), check_usable))

    @rpc("admin", timeout_s=_COPY_TIMEOUT_S)
    async def delete_session(self, request: pb.DeleteSessionRequest, call: Call) -> pb.DeleteSessionResponse:
        key = call.key(request.session)
        return pb.DeleteSessionResponse(
            deleted=await self.backend.eraser.erase(key, (await self.existing(key)).parent)
        )

    async def _workspace_to_restore(self, key: Key) -> Workspace:
        workspace = self.agents.workspace(self.agents.resolve((await self.existing(key)).agent))
        if workspace.folder:
            raise RefusedError(
                "state", "this agent works in a folder that the config names, which is never restored"
            )
        return workspace

    async def _restore(
        self, workspace: Workspace, key: Key, to_seq: int, command_seq: int, call: Call
    ) -> list[str]:
        """Put the files back as they were at `to_seq`, and log that, so that any replica sees the same."""
        events = await self.log_of(call).read(key[1])
        if any(event.type == "run_start" for event in events[command_seq:]):
            return []  # A late retry must not undo the work done since.
        try:
            unrecorded = await workspace.restore(*key, events[:to_seq])
        except ToolError as error:
            raise RefusedError("state", f"session {key[1]!r} did not get its files. {error}") from None
        for event in as_events(await workspace.scan(*key, events), baseline=True):
            await self.runtime.submit(key, Log(event, id=call.command_id(""), by=call.by))
        return unrecorded
