"""A sign-in stands for its token, and ends everywhere when it is ended."""

import asyncio

import pytest

from perdure.client import UnauthenticatedError
from perdure.kernel import RefusedError
from perdure.server.access.authentication import SIGN_INS_PER_TOKEN_MAX
from tests.server.access.test_two_replicas import pair  # noqa: F401
from tests.support.daemon import TOKEN, agent_table


async def has_ended(*attempts):
    for attempt in attempts:
        with pytest.raises(UnauthenticatedError):
            await attempt


@pytest.mark.parametrize("name", ["admin", "ada"])
async def test_signing_out_ends_calls_and_streams_on_both_replicas(pair, name):  # noqa: F811
    async with pair.on_lax() as admin:
        token = TOKEN if name == "admin" else (await admin.create_token(name, ["approve"])).secret
    async with pair.on_lax(token) as person:
        laptop, phone = await person.sign_in(), await person.sign_in()
        async with pair.on_strict(laptop.secret) as here, pair.on_lax(laptop.secret) as there:
            assert await here.whoami() == await there.whoami() == await person.whoami()
            with pytest.raises(RefusedError, match="cannot make another"):
                await here.sign_in()
            streams = [client.watch_approvals() for client in (here, there)]
            await asyncio.gather(*map(anext, streams))

            await here.sign_out()
            await has_ended(there.whoami(), here.whoami(), *map(anext, streams))

        async with pair.on_strict(phone.secret) as other:
            assert (await other.whoami()).name == name
        with pytest.raises(RefusedError, match="not a sign-in"):
            await person.sign_out()


async def test_a_sign_in_ends_with_its_token_its_time_or_enough_newer_ones(shop, client, postgres):
    made = await client.create_token("signs-in", ["view"])
    async with shop.daemon.client(made.secret) as person:
        oldest, second, *_, last = [await person.sign_in() for _ in range(SIGN_INS_PER_TOKEN_MAX + 1)]

    async def name_of(sign_in):
        async with shop.daemon.client(sign_in.secret) as signed_in:
            return (await signed_in.whoami()).name

    await has_ended(name_of(oldest))
    assert await name_of(second) == "signs-in"
    expire = f"update perdure.sign_ins set expires_at = now() where digest = sha256('{second.secret}')"
    postgres.query(expire, url=shop.database_url)
    await has_ended(name_of(second))

    assert await name_of(last) == "signs-in"
    await client.revoke_token("signs-in")
    await client.create_token("signs-in", ["admin"])
    await has_ended(name_of(last))


@pytest.mark.system
async def test_a_sign_in_shares_its_tokens_limit_and_ends_when_the_daemons_token_changes(
    start_daemon, model_server
):
    daemon = start_daemon(agent_table(model_server) + "\n[limits]\nstreams_per_token = 1\n")
    async with daemon.client() as admin:
        secret = (await admin.sign_in()).secret
        async with daemon.client(secret) as signed_in:
            await anext(stream := signed_in.watch_approvals())
            with pytest.raises(RefusedError, match="streams_per_token"):
                await anext(admin.watch_approvals())
            await stream.aclose()

    daemon.env["PERDURE_TOKEN"] = daemon.token = "another-token-of-the-daemon-itself"
    await asyncio.to_thread(daemon.restart)
    async with daemon.client(secret) as signed_in:
        await has_ended(signed_in.whoami())
