"""UserService: erasing a person."""

from perdure.kernel import RefusedError, User
from perdure.kernel.internal import checked_user
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.storage.queries import users
from perdure.storage.queries.schedules import delete_schedule
from perdure.v1 import users_pb2 as pb
from perdure.wire import to_proto

_ERASE_TIMEOUT_S = 600.0
_ROUNDS_MAX = 200  # Each erases a batch of sessions, and the user may be making more meanwhile.


class UserService(Service):
    @rpc("admin", timeout_s=_ERASE_TIMEOUT_S)
    async def erase_user(self, request: pb.EraseUserRequest, call: Call) -> pb.EraseUserResponse:
        database, tenant, user_id = self.database, call.tenant, checked_user(User(request.user)).id
        issuers = await self._issuers_meant(request, call)
        number = await users.start_erasure(database, tenant, call.by)
        if {"", *self.backend.access.customer_issuers(tenant)}.intersection(issuers):
            await users.remove_chat_token(database, tenant, user_id)
        await users.remove_sign_ins(database, tenant, user_id, issuers)
        await self.backend.access.forget_revoked()
        erased, schedules, configured = set[str](), set[int](), dict[int, str]()
        for _ in range(_ROUNDS_MAX):
            if not (sessions := await users.sessions_of(database, tenant, user_id, issuers)):
                break
            # Schedules go first: once their session is gone, nothing says whose they are.
            for key in await users.schedules_in(database, tenant, sessions):
                await delete_schedule(database, key)
                schedules.add(key)
            configured |= await users.schedules_in(database, tenant, sessions)
            for session in sessions:
                erased.update(await self.backend.eraser.erase((tenant, session)))
        else:
            remedy = "Stop whatever is making new ones, and run it again"
            raise RefusedError("state", f"erasure {number} is unfinished, as sessions keep coming. {remedy}")
        await users.forget_usage(database, tenant, user_id, issuers)
        erasure = await users.finish_erasure(
            database, number, len(erased), len(schedules - configured.keys())
        )
        return pb.EraseUserResponse(
            erasure=to_proto(erasure, pb.Erasure), configured_schedules=sorted(configured.values())
        )

    @rpc("admin")
    async def list_erasures(self, request: pb.ListErasuresRequest, call: Call) -> pb.ListErasuresResponse:
        found = await users.list_erasures(self.database, call.tenant)
        return pb.ListErasuresResponse(erasures=[to_proto(each, pb.Erasure) for each in found])

    async def _issuers_meant(self, request: pb.EraseUserRequest, call: Call) -> list[str]:
        """The same id from two issuers is two people, and an erasure cannot be undone."""
        if request.HasField("issuer"):
            if request.issuer and not request.issuer.isprintable():
                raise RefusedError("invalid", "an issuer is a URL")
            return [request.issuer]
        stored = await users.issuers_of(self.database, call.tenant, request.user)
        if len(issuers := (stored | self.backend.access.customer_issuers(call.tenant)) - {""}) > 1:
            raise RefusedError("invalid", f"name the user's issuer, one of {', '.join(sorted(issuers))}")
        return [*issuers, ""]
