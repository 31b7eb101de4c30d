"""JWTs and people's sign-ins, in a daemon."""

import asyncio
import contextlib
import secrets
import signal
import time
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest

from perdure.client import RefusedError, TooManyAttemptsError, UnauthenticatedError
from perdure.kernel import User
from tests.support.daemon import eventually
from tests.support.issuer import new_key
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, of_type, pending

pytestmark = pytest.mark.system

BACK = "http://127.0.0.1/back"


async def whoami(mall, token):
    async with mall.daemon.client(token) as client:
        return await client.whoami()


async def is_accepted(mall, token):
    with contextlib.suppress(UnauthenticatedError):
        return await whoami(mall, token)


async def post(mall, token, text="Hello."):
    message = {"id": "m", "role": "user", "content": text}
    body = {"threadId": "t", "runId": "r", "messages": [message], "tools": [], "context": []}
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
        headers = {"Authorization": f"Bearer {token}"}
        return await http.post(f"{mall.console}/agui", json=body, headers=headers)


@contextlib.asynccontextmanager
async def reloaded(mall, config):
    async def load(text):
        before = len(mall.daemon.logged("reloaded"))
        mall.daemon.configure(text)
        mall.daemon.signal(signal.SIGHUP)
        await eventually(lambda: len(mall.daemon.logged("reloaded")) > before)

    await load(config)
    try:
        yield
    finally:
        await load(mall.config())


async def code_for(client, sub):
    attempt = await client.begin_sign_in("staff", BACK)
    async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
        back = (await http.post(attempt.url, data={"sub": sub})).headers["location"]
    return parse_qs(urlsplit(back).query)["code"][0], attempt.verifier


async def test_claims_give_a_name_a_tenant_groups_roles_and_agents(mall, provider):
    ends = int(time.time()) + 600
    ann = await whoami(mall, provider.mint("ann", exp=ends, aud=["other", "perdure"]))
    assert (ann.name, ann.tenant, ann.expires_at) == (User("ann", provider.own).name, "default", ends)
    assert ann.roles == ("chat",)
    sam = await whoami(mall, provider.mint("sam", groups=["finance", "x"]))
    assert (sam.roles, sam.groups) == (("approve",), ("finance", "x"))

    claims = {"aud": "partners", "org": {"id": "acme"}, "https://example.com/teams": "bots"}
    bot = await whoami(mall, provider.mint("bot", **claims))
    assert (bot.tenant, bot.roles, bot.agents) == ("acme", ("run",), ("helper",))
    with pytest.raises(RefusedError, match="has no role"):
        await whoami(mall, provider.mint("bot", aud="partners", org={"id": "acme"}))
    for org in (None, {"id": ""}, {"id": "../default"}, {"id": ["acme"]}):
        with pytest.raises(UnauthenticatedError, match="no tenant"):
            await whoami(mall, provider.mint("bot", **claims | {"org": org}))


async def test_a_jwt_that_is_wrong_in_any_way_is_refused_on_grpc_and_agui(mall, provider):
    mint, head = provider.mint, provider.mint("ann").split(".")
    wrong = [
        (mint("ann", exp=time.time() - 1), "has expired"),
        (mint("ann", exp=None), "exp"),
        (mint("ann", exp=float("nan")), "has expired"),
        (mint("ann", exp="99999999999"), "has expired"),
        (mint("ann", nbf=time.time() + 3600), "not yet valid"),
        (mint("ann", algorithm="none"), "not signed with RS256"),
        (mint("ann", algorithm="HS256", key="k" * 32), "not signed with RS256"),
        (mint("ann", algorithm="RS512"), "not signed with RS256"),
        (mint("ann", key=new_key()), "not signed by any"),
        (".".join([head[0], mint("sam", groups="IT staff").split(".")[1], head[2]]), "not signed by any"),
        (mint("ann", iss=f"{provider.own}/"), "issuer and audience"),
        (mint("ann", aud="other"), "issuer and audience.* its aud is .*other"),
        (mint("ann", aud=None), "issuer and audience"),
        (mint("ann", iss=provider.url), "not signed by any"),
        (mint("ann", iss=f"{provider.url}/keyless"), "keys cannot be had"),
        (mint(None), "no user"),
        (mint("a\0b"), "no user"),
        (mint("x) via"), "cannot be told"),
        (mint("ann", groups={"finance": True}), "no list"),
        (mint("ann", padding="x" * 13_000), "over 16000"),
        ("a.b.c", "cannot be read"),
    ]
    for token, why in wrong:
        with pytest.raises(UnauthenticatedError, match=why):
            await whoami(mall, token)
        assert (await post(mall, token)).status_code == 401, why


async def test_a_long_jwt_chats_over_agui_and_its_session_is_its_persons(mall, provider):
    name, token = mall.script("Hello, Lee."), provider.mint("lee", padding="x" * 11_000)
    assert "Hello, Lee." in (await post(mall, token, name)).text
    async with mall.daemon.client() as admin:
        [session] = await admin.sessions(user="lee")
    assert (session.user.id, session.user.issuer) == ("lee", provider.own)


async def test_a_jwts_groups_count_as_approver_groups(mall, provider):
    name = mall.script(Call("refund", {"amount": 5}), "Done.")
    async with (
        mall.daemon.client() as admin,
        mall.daemon.client(provider.mint("ian", groups=["IT staff"])) as ian,
        mall.daemon.client(provider.mint("sam", groups=["finance"])) as sam,
    ):
        await admin.start(name, session=name, agent="other")
        [request] = await pending(admin, name)
        with pytest.raises(RefusedError, match="finance"):
            await ian.approve(request.id)
        await sam.approve(request.id)
        [answer] = of_type(await finished(admin, name), "approval_resolved")
        assert answer.by == User("sam", provider.own).name
        with pytest.raises(RefusedError, match="daemon's own token"):
            await ian.tokens(tenant="acme")


async def test_a_stream_ends_when_its_jwt_expires_and_the_run_goes_on(mall, provider):
    name = mall.script(Reply("Wait. ", hold := Hold(), "Done."))
    async with mall.daemon.client(provider.mint("eve")) as eve:
        session = (await eve.start(name)).session
        await hold.reached()
        async with mall.daemon.client(provider.mint("eve", exp=time.time() + 2)) as brief:
            with pytest.raises(UnauthenticatedError, match="has expired"):
                await finished(brief, session)
        hold.release()
        assert of_type(await finished(eve, session), "done")[0].text == "Wait. Done."


async def test_limits_are_per_person_however_many_jwts_they_have(mall, provider):
    def client(sub):
        claims = {"org": {"id": "acme"}, "https://example.com/teams": "bots", "jti": secrets.token_hex(4)}
        return mall.daemon.client(provider.mint(sub, aud="partners", **claims))

    async with client("one") as first, client("one") as second, client("two") as other:
        streams = [first.watch_approvals(), other.watch_approvals()]
        await asyncio.gather(*map(anext, streams))
        with pytest.raises(RefusedError, match="streams_per_person"):
            await anext(second.watch_approvals())
        calls = [each.whoami() for each in (first, second) * 100]
        assert "requests_per_s" in str(await asyncio.gather(*calls, return_exceptions=True))
        await other.whoami()
        await asyncio.gather(*(stream.aclose() for stream in streams))


async def test_a_new_key_is_fetched_and_a_withdrawn_one_stops_working(mall, provider):
    assert await whoami(mall, old := provider.mint("ann"))
    provider.rotate_own()
    new = provider.mint("ann")
    async with mall.daemon.client(new) as client:

        async def is_known():
            with contextlib.suppress(UnauthenticatedError):
                return await client.whoami()

        await eventually(is_known)
    assert not await is_accepted(mall, old)


async def test_a_code_signs_in_once_and_only_with_its_verifier_and_nonce(mall, provider):
    async with mall.daemon.client() as console:
        assert [(it.name, it.title) for it in await console.issuers()] == [("staff", "Example ID")]
        code, verifier = await code_for(console, "sam")
        with pytest.raises(RefusedError, match="did not accept"):
            await console.finish_sign_in("staff", BACK, code, "another" * 8)
        made = await console.finish_sign_in("staff", BACK, code, verifier)
        assert (await whoami(mall, made.secret)).roles == ("approve",)
        with pytest.raises(RefusedError, match="did not accept"):
            await console.finish_sign_in("staff", BACK, code, verifier)

        attempt = await console.begin_sign_in("staff", BACK)
        async with httpx2.AsyncClient(trust_env=False, timeout=60) as http:
            back = await http.post(attempt.url.replace("nonce=", "nonce=x"), data={"sub": "sam"})
        code = parse_qs(urlsplit(back.headers["location"]).query)["code"][0]
        with pytest.raises(RefusedError, match="another sign-in"):
            await console.finish_sign_in("staff", BACK, code, attempt.verifier)


async def test_a_jwts_sign_in_is_no_more_than_the_jwt_and_sign_out_ends_it(mall, provider):
    ends = int(time.time()) + 600
    async with mall.daemon.client(provider.mint("sam", groups="finance", exp=ends)) as sam:
        made = await sam.sign_in()
        assert await whoami(mall, made.secret) == await sam.whoami() and made.expires_at == ends
        with pytest.raises(RefusedError, match="not a sign-in"):
            await sam.sign_out()
    async with mall.daemon.client(made.secret) as signed_in:
        with pytest.raises(RefusedError, match="cannot make another"):
            await signed_in.sign_in()
        await anext(stream := signed_in.watch_approvals())
        await signed_in.sign_out()
        for attempt in (anext(stream), signed_in.whoami()):
            with pytest.raises(UnauthenticatedError):
                await attempt


async def test_erasing_a_person_ends_their_sign_ins(mall, provider):
    async with mall.daemon.client(provider.mint("leaver", groups="finance")) as leaver:
        made = await leaver.sign_in()
    assert await is_accepted(mall, made.secret)
    async with mall.daemon.client() as admin:
        await admin.erase_user("leaver", issuer=provider.own)
    assert not await is_accepted(mall, made.secret)


async def test_staff_who_have_only_a_sign_in_are_erased_without_naming_their_issuer(provider, start_daemon):
    staff = f'[auth.staff]\nissuer = "{provider.own}"\naudience = "perdure"\nroles = "view"\n'
    daemon = start_daemon(staff)
    async with daemon.client(provider.mint("leaver")) as leaver:
        made = await leaver.sign_in()
    async with daemon.client() as admin, daemon.client(made.secret) as signed_in:
        await signed_in.whoami()
        await admin.erase_user("leaver")
        with pytest.raises(UnauthenticatedError):
            await signed_in.whoami()


async def test_a_reload_takes_a_role_from_jwts_sign_ins_and_their_open_streams(mall, provider):
    token = provider.mint("sam", groups="finance")
    async with mall.daemon.client() as console:
        made = await console.finish_sign_in("staff", BACK, *await code_for(console, "sam"))
    async with mall.daemon.client(token) as by_jwt, mall.daemon.client(made.secret) as signed_in:
        streams = [by_jwt.watch_approvals(), signed_in.watch_approvals()]
        await asyncio.gather(*map(anext, streams))
        async with reloaded(mall, mall.config(finance="")):
            assert (await by_jwt.whoami()).roles == ("chat",)
            for stream, error in zip(streams, (RefusedError, UnauthenticatedError), strict=True):
                with pytest.raises(error):
                    await anext(stream)


async def test_a_flood_of_bad_credentials_is_limited_and_locks_nobody_out(mall, provider):
    async with mall.daemon.client() as admin:
        unused = await admin.create_token("unused", "view")
    async with (
        reloaded(mall, mall.config() + "[limits]\nbad_credentials_per_s = 1\n"),
        mall.daemon.client("pd_guess") as stranger,
        httpx2.AsyncClient(headers={"Origin": mall.console}, trust_env=False, timeout=60) as http,
    ):

        async def sign_in(token):
            return (await http.post(f"{mall.console}/sign-in", data={"token": token})).status_code

        async def flood():
            while True:
                errors.extend(
                    await asyncio.gather(*(stranger.whoami() for _ in range(30)), return_exceptions=True)
                )

        async def is_limited():
            forged = provider.mint("ann", algorithm="none")
            return (await post(mall, forged)).status_code == await sign_in("pd_guess") == 429

        errors, flooding = [], asyncio.create_task(flood())
        try:
            await eventually(lambda: any(isinstance(it, TooManyAttemptsError) for it in errors))
            await eventually(is_limited)
            assert await sign_in(unused.secret) == 303
            assert (await post(mall, provider.mint("new"), mall.script("Hello."))).status_code == 200
            assert (await post(mall, provider.mint("ann", exp=1))).status_code == 401
        finally:
            flooding.cancel()
        assert all(isinstance(it, UnauthenticatedError) for it in errors)


def test_the_command_line_makes_a_customers_token_for_one_agent(mall):
    cli, create = mall.daemon.cli, ("token", "create", "kiosk", "--role", "chat", "--agent", "helper")
    assert "come from several issuers" in cli(*create, check=False).stderr
    cli(*create, "--tenant", "station")
    [row] = [it for it in cli("token", "list", "--tenant", "station").stdout.splitlines() if "kiosk" in it]
    assert row.split()[-2:] == ["chat", "helper"]
