"""TokenService: making, listing and revoking tokens, and signing in and out with one."""

import contextlib
import time
from collections.abc import Iterator

from perdure.kernel import RefusedError
from perdure.kernel.internal import read_groups
from perdure.server.access import OWNER, ROLES, digest, new_secret
from perdure.server.api.checks import check_id
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.failures import warn_now_and_then
from perdure.server.identity.errors import IssuerError
from perdure.storage.queries.tokens import Token, add_token, list_tokens, remove_token
from perdure.v1 import events_pb2, tokens_pb2 as pb
from perdure.wire import to_proto

_RESERVED_NAMES = (OWNER.name, "handler")  # Events would credit these to someone else.
_LIFE_S_MAX = 100 * 365 * 86_400
_SIGN_IN_TIMEOUT_S = 55.0  # It may wait for the issuer several times.


class TokenService(Service):
    @rpc("view", confines=True)
    async def who_am_i(self, request: pb.WhoAmIRequest, call: Call) -> pb.WhoAmIResponse:
        user = to_proto(call.user, events_pb2.User) if call.user else None
        return pb.WhoAmIResponse(token=to_proto(call.caller.token, pb.Token), user=user)

    @rpc("view", confines=True)
    async def sign_in(self, request: pb.SignInRequest, call: Call) -> pb.SignInResponse:
        secret, expires_at = await self.backend.access.sign_in(call.caller)
        return pb.SignInResponse(secret=secret, expires_at=expires_at)

    @rpc("view", confines=True)
    async def sign_out(self, request: pb.SignOutRequest, call: Call) -> pb.SignOutResponse:
        await self.backend.access.sign_out(call.caller)
        return pb.SignOutResponse()

    @rpc("view")
    async def list_issuers(self, request: pb.ListIssuersRequest, call: Call) -> pb.ListIssuersResponse:
        flows = self.backend.access.issuers.flows.items()
        return pb.ListIssuersResponse(
            issuers=[pb.Issuer(name=name, title=flow.issuer.table.title or name) for name, flow in flows]
        )

    @rpc("view")
    async def begin_sign_in(self, request: pb.BeginSignInRequest, call: Call) -> pb.BeginSignInResponse:
        with _asking_issuer():
            attempt = await self.backend.access.issuers.flow(request.name).begin(request.redirect_uri)
        return pb.BeginSignInResponse(url=attempt.url, state=attempt.state, verifier=attempt.verifier)

    @rpc("view", timeout_s=_SIGN_IN_TIMEOUT_S)
    async def finish_sign_in(self, request: pb.FinishSignInRequest, call: Call) -> pb.FinishSignInResponse:
        with _asking_issuer():
            secret, expires_at = await self.backend.access.finish_sign_in(
                request.name, request.redirect_uri, request.code, request.verifier
            )
        return pb.FinishSignInResponse(secret=secret, expires_at=expires_at)

    @rpc("admin")
    async def create_token(self, request: pb.CreateTokenRequest, call: Call) -> pb.CreateTokenResponse:
        roles = tuple(role for role in ROLES if role in request.roles)
        if not roles or set(request.roles) - set(roles):
            raise RefusedError("invalid", f"give a token one or more of the roles {', '.join(ROLES)}")
        if "chat" in roles and len(roles) > 1:
            raise RefusedError("invalid", "the role chat goes with no other, as those see all sessions")
        if "chat" in roles and len(self.backend.access.customer_issuers(_tenant(request.tenant, call))) > 1:
            raise RefusedError("invalid", "customers come from several issuers here, so they must use JWTs")
        if ("work" in roles or request.pool) and (roles != ("work",) or request.agents or not request.pool):
            raise RefusedError(
                "invalid", "a worker's token has a pool, the role work, and no other role or agent"
            )
        pool = request.pool and check_id("pool", request.pool)
        if request.agents and "admin" in roles:
            raise RefusedError("invalid", "an admin cannot be limited to agents, since it can make tokens")
        agents = tuple(dict.fromkeys(self.agents.resolve(check_id("agent", name)) for name in request.agents))
        name, tenant, now = check_id("token", request.name), _tenant(request.tenant, call), time.time()
        token = Token(name, tenant, roles, now, _groups(request), _expiry(request, call, now), agents, pool)
        secret = new_secret(token)
        if token.name in _RESERVED_NAMES or not await add_token(self.database, token, digest(secret)):
            raise RefusedError(
                "state", f"the name {token.name!r} is taken; choose another, or revoke that token"
            )
        return pb.CreateTokenResponse(token=to_proto(token, pb.Token), secret=secret)

    @rpc("admin")
    async def list_tokens(self, request: pb.ListTokensRequest, call: Call) -> pb.ListTokensResponse:
        tokens = await list_tokens(self.database, _tenant(request.tenant, call))
        return pb.ListTokensResponse(tokens=[to_proto(token, pb.Token) for token in tokens])

    @rpc("admin")
    async def revoke_token(self, request: pb.RevokeTokenRequest, call: Call) -> pb.RevokeTokenResponse:
        if not await remove_token(
            self.database, _tenant(request.tenant, call), check_id("token", request.name)
        ):
            raise RefusedError("not_found", f"there is no token named {request.name!r}")
        await self.backend.access.forget_revoked()
        return pb.RevokeTokenResponse()


@contextlib.contextmanager
def _asking_issuer() -> Iterator[None]:
    """The cause is not for whoever is signing in."""
    try:
        yield
    except IssuerError as error:
        warn_now_and_then("a sign-in failed at its issuer", problem=str(error))
        raise RefusedError(
            "state", "the issuer does not answer as it should; the daemon's log says more"
        ) from None


def _groups(request: pb.CreateTokenRequest) -> tuple[str, ...]:
    try:
        return read_groups(list(request.groups), "groups")
    except ValueError as error:
        raise RefusedError("invalid", str(error)) from None


def _expiry(request: pb.CreateTokenRequest, call: Call, now: float) -> float | None:
    """No later than its maker's, or a token could outlast its own end."""
    ends = [call.caller.token.expires_at]
    if request.HasField("expires_in_s"):
        if not 0 < request.expires_in_s <= _LIFE_S_MAX:
            raise RefusedError("invalid", "a token's life must be more than nothing, and at most 100 years")
        ends.append(now + request.expires_in_s)
    return min(filter(None, ends), default=None)


def _tenant(named: str, call: Call) -> str:
    if named not in ("", call.tenant) and call.caller.token is not OWNER:
        raise RefusedError("forbidden", "only the daemon's own token manages other tenants' tokens")
    return check_id("tenant", named or call.tenant)
