"""TLS, tokens and the second-person rule, on two replicas.

`strict` has the agents and demands a client certificate. `lax` has another agent and demands none.
"""

import asyncio
import hashlib
import json
from types import SimpleNamespace

import pytest

from perdure.client import UnauthenticatedError, UnreachableError
from perdure.kernel import RefusedError
from perdure.machine import SetupError
from perdure.server.api import listener
from perdure.server.config import ServerConfig
from tests.server.access.certificates import Authority
from tests.support.daemon import TOKEN, Daemon, agent_table
from tests.support.model_server import Call, Hold, Reply, ScriptedModel
from tests.support.shop_fixtures import Shop, finished, of_type, pending


@pytest.fixture(scope="module")
def pair(postgres, tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("tls"), postgres.create_database(migrated=True)
    authority = Authority(folder, "authority")
    one, two, person = map(authority.issue, ("one", "two", "person"))
    chain = two.cert.read_text() + authority.cert.read_text()
    two.cert.write_text(chain, "utf-8-sig", newline="\r\n")
    with ScriptedModel() as model:
        shop = Shop(folder, model)
        tls = {"tls_cert": str(one.cert), "tls_key": str(one.key), "tls_client_ca": str(authority.cert)}
        config = shop.config() + agent_table(model, "lead", second_person=True, subagents=["helper"])
        strict = Daemon(folder / "strict", url, config, **shop.daemon_options(**tls, log_level="debug"))
        tls = {"tls_cert": str(two.cert), "tls_key": str(two.key)}
        lax = Daemon(folder / "lax", url, agent_table(model, "elsewhere"), server=tls)
        files = {"tls_ca": authority.cert, "tls_cert": person.cert, "tls_key": person.key}
        strict.env |= {f"PERDURE_{key.upper()}": str(path) for key, path in files.items()}
        try:
            for daemon in [strict.start(wait=False), lax.start(wait=False)]:
                daemon.wait_until_ready()
            yield SimpleNamespace(
                shop=shop,
                url=url,
                strict=strict,
                lax=lax,
                authority=authority,
                on_strict=lambda token=TOKEN: strict.client(token, **files),
                on_lax=lambda token=TOKEN: lax.client(token, tls_ca=authority.cert),
            )
        finally:
            strict.kill()
            lax.kill()
    assert "Traceback" not in strict.output + lax.output


async def test_tls_and_mutual_tls_let_in_only_the_right_certificates(pair, tmp_path):
    other = Authority(tmp_path, "other")
    outsider, ca = other.issue("outsider"), pair.authority.cert
    for daemon, options in [
        (pair.lax, {}),
        (pair.lax, {"tls_ca": other.cert}),
        (pair.strict, {"tls_ca": ca}),
        (pair.strict, {"tls_ca": ca, "tls_cert": outsider.cert, "tls_key": outsider.key}),
    ]:
        async with daemon.client(**options) as client:
            with pytest.raises(UnreachableError):
                await client.whoami()

    async with pair.on_lax() as lax, pair.on_strict() as strict, pair.on_strict("wrong") as tokenless:
        assert (await lax.whoami()).name == (await strict.whoami()).name == "admin"
        with pytest.raises(UnauthenticatedError):
            await tokenless.whoami()


async def test_live_text_is_relayed_between_replicas_with_certificates_of_their_own(pair):
    hold = Hold()
    session = pair.shop.script(Reply("So far", hold, ", so good."))
    async with pair.on_strict() as strict, pair.on_lax() as lax:
        await strict.start(session, session=session)
        async with lax.watch(session) as events:
            async for event in events:
                if event.type == "text_delta":
                    break
        hold.release()
        assert event.text == "So far"


async def test_a_token_from_the_cli_is_stored_hashed_and_revoking_it_ends_its_streams(pair, postgres):
    def token(*arguments):
        printed = pair.strict.cli("token", *arguments, "--tenant", "acme", "--json").stdout
        return [json.loads(line) for line in printed.splitlines()]

    secret = token("create", "ci", "--role", "run", "--role", "view")[0]["secret"]
    (listed,) = token("list")
    assert (listed["name"], listed["tenant"], listed["roles"]) == ("ci", "acme", ["view", "run"])
    (row,) = postgres.query("select digest, t::text from perdure.tokens t where name = 'ci'", url=pair.url)
    assert row[0] == hashlib.sha256(secret.encode()).digest() and secret[3:] not in f"{row[1]}{listed}"

    async with pair.on_strict(secret) as here, pair.on_lax(secret) as there, pair.on_lax() as admin:
        streams = [client.watch_approvals() for client in (here, there)]
        await asyncio.gather(*map(anext, streams))
        await asyncio.to_thread(token, "revoke", "ci")

        for attempt in (*map(anext, streams), here.whoami(), there.whoami()):
            with pytest.raises(UnauthenticatedError):
                await attempt
        assert await admin.tokens(tenant="acme") == []
    assert not any(text in pair.strict.output + pair.lax.output for text in (secret, TOKEN))


async def test_the_second_person_rule_travels_with_the_request(pair):
    refunding = (Call("refund", {"amount": 1}), "Done.")
    plain, guarded, child = (pair.shop.script(*refunding) for _ in range(3))
    parent = pair.shop.script(Call("subagent", {"agent": "helper", "prompt": child}), "Done.")

    async with pair.on_strict() as strict, pair.on_lax() as lax:
        await strict.start(plain, session=plain)
        await lax.approve((await pending(lax, plain))[0].id)

        for session, agent in ((guarded, "guarded"), (parent, "lead")):
            await strict.start(session, session=session, agent=agent)
            (request,) = await pending(lax, session)
            await strict.reconfigure(session, agent="default")  # Which has no such rule.
            for starter in (strict, lax):
                with pytest.raises(RefusedError, match="someone else must approve"):
                    await starter.approve(request.id)

            async with pair.on_lax((await lax.create_token(agent, ["approve"])).secret) as colleague:
                await colleague.approve(request.id)
            assert of_type(await finished(lax, request.session), "approval_resolved")[0].by == agent
            assert pair.shop.journal(request.session) == ["refund 1 0"]


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "localhost.example"])
def test_listening_beyond_loopback_takes_tls_or_the_flag(host, tmp_path, monkeypatch):
    def stop_before_binding(*_):
        raise SetupError("it would have listened")

    monkeypatch.setattr(listener, "_check_free", stop_before_binding)
    cert, key = Authority(tmp_path, "authority").issue("server")
    for settings, words in [
        ({}, "tokens would travel in clear.*--insecure"),
        ({"insecure": True}, "it would have listened"),
        ({"tls_cert": cert, "tls_key": key}, "it would have listened"),
    ]:
        with pytest.raises(SetupError, match=words):
            listener.Listener(ServerConfig(listen=f"{host}:7437", **settings))


async def test_a_wrong_tls_file_is_named(tmp_path):
    authority = Authority(tmp_path, "authority")
    one, two = authority.issue("one"), authority.issue("two")
    (tmp_path / "notes.txt").write_text("not a certificate")
    for settings, words in [
        ({"tls_key": two.key}, "are a matching PEM pair"),
        ({"tls_key": one.key, "tls_client_ca": tmp_path / "notes.txt"}, "notes.txt is not a PEM file"),
    ]:
        with pytest.raises(SetupError, match=words):
            listener.Listener(ServerConfig(listen="127.0.0.1:0", tls_cert=one.cert, **settings))
