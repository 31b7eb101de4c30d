"""ExecutorService: workers and frontends that run tools elsewhere."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from perdure.kernel import (
    CallOffered,
    ClientToolsDeclared,
    ImageBlock,
    RefusedError,
    RemoteToolSpec,
    SessionCreated,
    State,
)
from perdure.kernel.internal import ClaimCall, Log, ReturnCall, Session, check_remote_tools, state_at
from perdure.machine.logs import get_logger
from perdure.server.api.checks import check_id, one_of
from perdure.server.api.customer_tools import check_customers_tools
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.sessions.runtime import no_such_session
from perdure.storage.commits.projection import as_column
from perdure.storage.queries import executors, offers
from perdure.storage.queries.executors import ExecutorId
from perdure.storage.queries.offers import Queue
from perdure.v1 import events_pb2, executors_pb2 as pb
from perdure.wire import from_proto, to_proto

_Status = Literal["completed", "failed", "denied", "cancelled", "unknown", "released", "lost"]
_TAKEN_MAX = 100
_WAIT_S_MAX = 20.0
_DIGESTS_MAX = 256

log = get_logger()


class ExecutorService(Service):
    @rpc("run", confines=True, for_workers=True)
    async def heartbeat(self, request: pb.HeartbeatRequest, call: Call) -> pb.HeartbeatResponse:
        queue, ttl_s = _queue(request, call), self.backend.access.config.server.lease_ttl_s
        who = ExecutorId(call.tenant, queue.pool, check_id("executor", request.executor))
        specs = checked_specs(request.tools) if request.joining else ()
        self.agents.pools.has_had_executors = True
        if request.leaving:
            await executors.leave(self.database, who)
        elif request.joining:
            await executors.join(
                self.database, who, as_column(request.name), specs if who.pool else (), ttl_s
            )
        mismatched = await executors.renew(self.database, who, ttl_s)
        if who.pool and (request.joining or request.leaving):
            await self.agents.pools.refresh(self.database)
            said = "a worker has left" if request.leaving else "a worker has joined"
            log.info(said, tenant=who.tenant, pool=who.pool, worker=request.name)
        if mismatched and request.joining:
            log.warning(
                "a worker's tools differ from its pool's",
                pool=who.pool,
                worker=request.name,
                tools=mismatched,
            )
        held = await offers.held_by(self.database, queue, who.id)
        return pb.HeartbeatResponse(
            expelled=mismatched is None,
            ttl_s=ttl_s,
            digests=[spec.digest for spec in specs],
            mismatched=mismatched,
            held=[pb.HeldCall(session=session, id=id, claim=claim) for session, id, claim in held],
        )

    @rpc("run", confines=True, for_workers=True)
    async def take_calls(self, request: pb.TakeCallsRequest, call: Call) -> pb.TakeCallsResponse:
        queue, claim = _queue(request, call), check_id("claim", request.claim)
        if not (1 <= request.count <= _TAKEN_MAX and 0 <= request.wait_s <= _WAIT_S_MAX):
            raise RefusedError(
                "invalid", f"count is from 1 to {_TAKEN_MAX}, and wait_s up to {_WAIT_S_MAX:g}"
            )
        if len(request.digests) > _DIGESTS_MAX or sum(map(len, request.digests)) > 16 * _DIGESTS_MAX:
            raise RefusedError("limit", f"an executor has at most {_DIGESTS_MAX} tools")
        executor = check_id("executor", request.executor) if queue.pool or request.executor else ""
        digests = frozenset([*request.digests, *(spec.digest for spec in checked_specs(request.tools))])

        def check(state: State) -> None:  # It may have been made after the call was admitted.
            if state.created and not call.reaches(state.user, [*state.created.ancestor_agents, state.agent]):
                raise no_such_session(queue.session)
            if call.caller.revoked:
                raise RefusedError("forbidden", "the token was revoked")

        taken = await self.backend.dispatcher.take(
            queue,
            lambda id: ClaimCall(
                id, queue.pool, claim, digests, executor, id=call.command_id(""), by=call.by
            ),
            request.count,
            request.wait_s,
            check,
        )
        return pb.TakeCallsResponse(
            calls=[_remote_call(call.tenant, *each, claim, executor) for each in taken],
            result_bytes_max=self.backend.access.config.limits.input_bytes,
        )

    @rpc("run", for_workers=True)
    async def return_call(self, request: pb.ReturnCallRequest, call: Call) -> pb.ReturnCallResponse:
        status: _Status = one_of("status", request.status, _Status, "completed")
        images = tuple(ImageBlock(image.media_type, image.data) for image in request.images)
        # By this id a repeat is known, even after the call has ended. The real result may follow "unknown".
        id = call.command_id(
            f"{request.pool}/{request.id}/{request.claim}/{int(status in ('unknown', 'lost'))}"
        )
        command = ReturnCall(
            request.id, request.pool, request.claim, status, request.text, images, id=id, by=call.by
        )
        return pb.ReturnCallResponse(seq=await self.runtime.submit(call.key(request.session), command))

    @rpc("run")
    async def list_client_calls(
        self, request: pb.ListClientCallsRequest, call: Call
    ) -> pb.ListClientCallsResponse:
        await self.existing(key := call.key(request.session))
        state, response = await state_at(self.log_of(call), key[1]), pb.ListClientCallsResponse()
        for id, offer in state.offers.items():
            holder = (claim.claim, claim.executor) if (claim := state.waits[id].claim) else ("", "")
            if not offer.pool:
                response.calls.append(_remote_call(call.tenant, key[1], offer, state.created, *holder))
        return response

    @rpc("run")
    async def declare_client_tools(
        self, request: pb.DeclareClientToolsRequest, call: Call
    ) -> pb.DeclareClientToolsResponse:
        def check(session: Session) -> None:
            self.require_agent(call, session.state.agent)
            if tools:
                self.agents.check_client_tools(session.state.agent, call.tenant, tools)

        tools = tuple(from_proto(tool, RemoteToolSpec) for tool in request.tools)
        if call.caller.only_chats:
            check_customers_tools(tools)
        seq = await self.submit(request, call, Log(ClientToolsDeclared(tools)), check)
        return pb.DeclareClientToolsResponse(seq=seq)

    @rpc("view")
    async def list_pools(self, request: pb.ListPoolsRequest, call: Call) -> pb.ListPoolsResponse:
        pools: dict[str, dict[str, Any]] = defaultdict(lambda: {"tools": [], "workers": []})
        for tool in await executors.listed_tools(self.database, tenant=call.tenant):
            about = tool.spec.description if tool.spec else ""
            pools[tool.pool]["tools"].append(
                pb.PoolTool(name=tool.name, description=about, workers=tool.workers)
            )
        for it in await executors.list_workers(self.database, call.tenant):
            pools[it.pool]["workers"].append(
                pb.PoolWorker(
                    id=it.id,
                    name=it.name,
                    joined_at=it.joined_at,
                    running=it.running,
                    mismatched=it.mismatched,
                )
            )
        for backlog in await offers.backlogs(self.database, call.tenant):
            pools[backlog.pool] |= dict(zip(backlog._fields[2:], backlog[2:], strict=True))
        names = sorted({*pools, *self.agents.pool_names(call.tenant)})
        return pb.ListPoolsResponse(pools=[pb.Pool(name=name, **pools[name]) for name in names])

    @rpc("admin")
    async def forget_tool(self, request: pb.ForgetToolRequest, call: Call) -> pb.ForgetToolResponse:
        pool, name = check_id("pool", request.pool), as_column(request.name)
        if not await executors.forget_tool(self.database, call.tenant, pool, name):
            raise RefusedError("state", f"{pool}/{name} is not listed, or a connected worker still offers it")
        await self.agents.pools.refresh(self.database)
        return pb.ForgetToolResponse()


def checked_specs(tools: Iterable[events_pb2.RemoteToolSpec]) -> tuple[RemoteToolSpec, ...]:
    check_remote_tools(specs := tuple(from_proto(tool, RemoteToolSpec) for tool in tools))
    return specs


def _queue(request: pb.HeartbeatRequest | pb.TakeCallsRequest, call: Call) -> Queue:
    if bool(request.pool) == bool(request.session):
        raise RefusedError("invalid", "name a pool or a session, and not both")
    if request.pool:
        return Queue(call.tenant, check_id("pool", request.pool))
    return Queue(call.tenant, "", call.key(request.session)[1])


def _remote_call(
    tenant: str, session: str, offer: CallOffered, created: SessionCreated | None, claim: str, executor: str
) -> pb.RemoteCall:
    remote = to_proto(offer, pb.RemoteCall)
    remote.tenant, remote.session, remote.claim, remote.executor = tenant, session, claim, executor
    if created and created.user:
        remote.user.CopyFrom(to_proto(created.user, events_pb2.User))
    if created and offer.pool:
        remote.context = created.context
        remote.labels.extend(created.labels)
    return remote
