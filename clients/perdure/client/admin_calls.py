"""The client's calls for agents, tokens and evals."""

from collections.abc import Iterable, Mapping

from perdure.client.commands import Arguments, json_text, json_value
from perdure.client.connection import CALL_TIMEOUT_S, Connection, build, command_id_or_new, session_or_new
from perdure.client.records import (
    AgentInfo,
    Catalog,
    CommandResult,
    Completion,
    ErasedUser,
    Erasure,
    Issuer,
    NewToken,
    SignIn,
    SignInAttempt,
    Token,
)
from perdure.kernel import User
from perdure.v1 import agents_pb2, evals_pb2, events_pb2, tokens_pb2, users_pb2
from perdure.wire import from_proto, to_proto

_COMPLETE_TIMEOUT_S = 900.0


class AdminCalls:
    _connection: Connection

    async def catalog(self) -> Catalog:
        """The daemon's agents, its models and its default agent."""
        request = agents_pb2.ListAgentsRequest()
        return from_proto(await self._connection.call(lambda to: to.agents.ListAgents, request), Catalog)

    async def agents(self) -> list[AgentInfo]:
        """The agents that the daemon hosts."""
        return list((await self.catalog()).agents)

    async def whoami(self) -> Token:
        """The caller's own token."""
        response = await self._connection.call(lambda to: to.tokens.WhoAmI, tokens_pb2.WhoAmIRequest())
        return from_proto(response.token, Token)

    async def sign_in(self) -> SignIn:
        """Make a secret that stands for this client's token, for a frontend to keep in the token's place."""
        request = tokens_pb2.SignInRequest()
        return from_proto(await self._connection.call(lambda to: to.tokens.SignIn, request), SignIn)

    async def sign_out(self) -> None:
        """End the sign-in whose secret this client has as its token, with its streams on every replica."""
        await self._connection.call(lambda to: to.tokens.SignOut, tokens_pb2.SignOutRequest())

    async def issuers(self) -> list[Issuer]:
        """The issuers through which staff can sign in."""
        response = await self._connection.call(
            lambda to: to.tokens.ListIssuers, tokens_pb2.ListIssuersRequest()
        )
        return [from_proto(issuer, Issuer) for issuer in response.issuers]

    async def begin_sign_in(self, name: str, redirect_uri: str) -> SignInAttempt:
        """Begin to sign someone in through the issuer `name`, which sends them back to `redirect_uri`."""
        request = build(tokens_pb2.BeginSignInRequest, name=name, redirect_uri=redirect_uri)
        return from_proto(
            await self._connection.call(lambda to: to.tokens.BeginSignIn, request), SignInAttempt
        )

    async def finish_sign_in(self, name: str, redirect_uri: str, code: str, verifier: str) -> SignIn:
        """Exchange the `code` that a browser came back with for a secret that stands for its person."""
        request = build(
            tokens_pb2.FinishSignInRequest, name=name, redirect_uri=redirect_uri, code=code, verifier=verifier
        )
        response = await self._connection.call(lambda to: to.tokens.FinishSignIn, request, repeatable=False)
        return SignIn(response.secret, response.expires_at)

    async def create_token(
        self,
        name: str,
        roles: Iterable[str],
        *,
        tenant: str = "",
        groups: Iterable[str] = (),
        expires_in_s: float | None = None,
        agents: Iterable[str] = (),
        pool: str = "",
    ) -> NewToken:
        """Make a token with the role chat, or with any of view, run, approve and admin.

        Rules can name its `groups`. With `agents`, it reaches only those and their sessions.
        A worker's token has the role work alone, and the one `pool` that it serves.
        """
        request = build(
            tokens_pb2.CreateTokenRequest,
            name=name,
            roles=[roles] if isinstance(roles, str) else roles,
            tenant=tenant,
            groups=[groups] if isinstance(groups, str) else groups,
            expires_in_s=expires_in_s,
            agents=[agents] if isinstance(agents, str) else agents,
            pool=pool,
        )
        response = await self._connection.call(lambda to: to.tokens.CreateToken, request, repeatable=False)
        return from_proto(response, NewToken)

    async def erase_user(self, user: str, *, issuer: str | None = None) -> ErasedUser:
        """Delete all of a person's sessions for good. Name their `issuer` if the id could be from several."""
        request = build(users_pb2.EraseUserRequest, user=user, issuer=issuer)
        response = await self._connection.call(lambda to: to.users_service.EraseUser, request, timeout_s=660)
        return from_proto(response, ErasedUser)

    async def erasures(self) -> list[Erasure]:
        """The tenant's last 1,000 erasures, newest first."""
        request = users_pb2.ListErasuresRequest()
        response = await self._connection.call(lambda to: to.users_service.ListErasures, request)
        return [from_proto(erasure, Erasure) for erasure in response.erasures]

    async def tokens(self, *, tenant: str = "") -> list[Token]:
        """A tenant's tokens, by default the caller's."""
        request = build(tokens_pb2.ListTokensRequest, tenant=tenant)
        response = await self._connection.call(lambda to: to.tokens.ListTokens, request)
        return [from_proto(token, Token) for token in response.tokens]

    async def revoke_token(self, name: str, *, tenant: str = "") -> None:
        """Revoke a token and end its open streams."""
        request = build(tokens_pb2.RevokeTokenRequest, name=name, tenant=tenant)
        await self._connection.call(lambda to: to.tokens.RevokeToken, request, repeatable=False)

    async def put_files(
        self, session: str, files: Mapping[str, bytes | str], *, command_id: str | None = None
    ) -> int:
        """Write files into an idle session's workspace as its baseline. Returns the event's `seq`."""
        encoded = {path: data.encode() if isinstance(data, str) else data for path, data in files.items()}
        command_id = command_id_or_new(command_id)
        request = build(evals_pb2.PutFilesRequest, session=session, files=encoded, command_id=command_id)
        return (await self._connection.call(lambda to: to.evals.PutFiles, request)).seq

    async def run_command(self, session: str, command: str, *, timeout_s: float = 120.0) -> CommandResult:
        """Run a shell command in an idle session's workspace, in its agent's sandbox. Nothing is logged."""
        request = build(evals_pb2.RunCommandRequest, session=session, command=command, timeout_s=timeout_s)
        response = await self._connection.call(
            lambda to: to.evals.RunCommand, request, repeatable=False, timeout_s=timeout_s + CALL_TIMEOUT_S
        )
        return from_proto(response, CommandResult)

    async def start_recorded(
        self,
        recording: Arguments,
        *,
        session: str | None = None,
        agent: str = "",
        model: str = "",
        context: Arguments | None = None,
        for_user: User | None = None,
        command_id: str | None = None,
    ) -> str:
        """Make an idle session that plays a recording in place of real tools, and return its id."""
        command_id = command_id_or_new(command_id)
        request = build(
            evals_pb2.StartRecordedRequest,
            session=session_or_new(session, command_id),
            agent=agent,
            model=model,
            recording=json_text(recording),
            context=json_text(context),
            for_user=to_proto(for_user, events_pb2.User) if for_user else None,
            command_id=command_id,
        )
        return (await self._connection.call(lambda to: to.evals.StartRecorded, request)).session

    async def move_clock(
        self, session: str, seconds: float | None = None, *, command_id: str | None = None
    ) -> int:
        """Put a session's clock forward, by default to its next deadline. It is for tests."""
        command_id = command_id_or_new(command_id)
        request = build(evals_pb2.MoveClockRequest, session=session, seconds=seconds, command_id=command_id)
        return (await self._connection.call(lambda to: to.evals.MoveClock, request)).seq

    async def answer_callback(self, session: str, id: str, data: object = None) -> int:
        """Do what a POST to a callback's URL does, given the id that the log has for it. It is for tests."""
        request = build(evals_pb2.AnswerCallbackRequest, session=session, id=id, data=json_value(data))
        return (await self._connection.call(lambda to: to.evals.AnswerCallback, request)).seq

    async def complete(
        self, prompt: str, *, model: str = "", system: str = "", response_schema: Arguments | None = None
    ) -> Completion:
        """Put one prompt to a configured model, outside any session."""
        schema = json_text(response_schema)
        request = build(
            evals_pb2.CompleteRequest, prompt=prompt, model=model, system=system, response_schema=schema
        )
        response = await self._connection.call(
            lambda to: to.evals.Complete, request, repeatable=False, timeout_s=_COMPLETE_TIMEOUT_S
        )
        return from_proto(response, Completion)
