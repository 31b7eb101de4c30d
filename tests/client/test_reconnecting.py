"""The client when connections break and daemons die."""

import asyncio

import pytest

from perdure.client import Client, UnreachableError
from tests.client.proxy import Proxy
from tests.support.daemon import eventually, free_port
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, of_type, pending


def stored(events):
    return [event for event in events if not event.type.endswith("_delta")]


async def test_streams_of_every_kind_carry_on_across_a_sigkill(shop):
    name = shop.script(Call("refund", {"amount": 5}), "Done", "Again")
    states, run_events = [], []
    async with shop.daemon.client(on_connection=states.append) as client, client.converse(name) as talk:
        inbox, run = client.watch_approvals(session=name), client.run(name, session=name)
        assert not (await anext(inbox)).pending
        while not of_type(run_events, "approval_request"):
            run_events.append(await anext(run))
        [request] = (await anext(inbox)).opened

        shop.daemon.kill()
        approving = asyncio.create_task(talk.approve(request.id))
        await asyncio.to_thread(shop.daemon.start)
        await approving
        run_events += [event async for event in run]
        change = await anext(inbox)
        log = await client.log(name)
        talk_events = []
        while not of_type(talk_events, "done"):
            talk_events.append(await anext(talk))
        await inbox.aclose()

    assert stored(talk_events) == log and stored(run_events) == log[run_events[0].seq - 1 :]
    assert (change.opened, [closed.id for closed in change.closed]) == ((), [request.id])
    assert shop.journal(name) == ["refund 5 0"]
    assert states[0] is False and states[-1] is True


async def test_text_that_is_sent_again_after_a_cut_is_not_shown_again(shop):
    first, second = Hold(), Hold()
    name = shop.script(Reply("naïve 🙂", first, " two", second, " three"))
    async with Proxy(shop.daemon.address) as proxy, Client(proxy.address, shop.daemon.token) as client:
        events = []
        async for event in client.run(name, session=name):
            events.append(event)
            if event.type == "text_delta" and not first.released.is_set():
                proxy.cut()
                first.release()
                await second.reached()
            elif event.type == "text_delta":
                second.release()
        log = await client.log(name)

    assert proxy.connections == 2
    assert "".join(delta.text for delta in of_type(events, "text_delta")) in (
        "naïve 🙂 two",
        "naïve 🙂 two three",
    )
    assert stored(events) == log[events[0].seq - 1 :]


async def test_input_whose_reply_was_lost_is_sent_again_and_applies_once(shop, client):
    name = shop.script("Hello")
    async with Proxy(shop.daemon.address) as proxy, Client(proxy.address, shop.daemon.token) as unlucky:
        await unlucky.whoami()
        proxy.mute()
        sending = asyncio.create_task(unlucky.send(name))
        await eventually(lambda: shop.requests(name))
        proxy.cut()
        result = await sending

    assert result.text == "Hello" and len(shop.requests(name)) == 1
    assert [it.id for it in await client.sessions(search=name) if it.title == name] == [result.session]


async def test_a_call_that_is_unsafe_to_repeat_is_not_sent_again(shop, client):
    async with Proxy(shop.daemon.address) as proxy, Client(proxy.address, shop.daemon.token) as unlucky:
        await unlucky.whoami()
        proxy.mute()
        creating = asyncio.create_task(unlucky.create_token("client-once", ["view"]))

        async def created():
            return "client-once" in [token.name for token in await client.tokens()]

        await eventually(created)
        proxy.cut()
        with pytest.raises(UnreachableError, match="whether it took effect"):
            await creating


async def test_a_silent_connection_is_noticed_by_its_missing_heartbeats(shop, client):
    name = shop.script(Call("refund", {"amount": 5}), "Done")
    async with (
        Proxy(shop.daemon.address) as proxy,
        Client(proxy.address, shop.daemon.token, silence_s=1) as viewer,
    ):
        async for event in viewer.run(name, session=name):
            if event.type == "approval_request":
                proxy.mute()
                await client.approve(event.id)

    assert event.text == "Done" and proxy.connections >= 2


async def test_a_quiet_stream_outlasts_a_proxys_idle_limit(shop, client):
    name = shop.script(Call("refund", {"amount": 5}), "Done")
    async with (
        Proxy(shop.daemon.address, idle_limit_s=1) as proxy,
        Client(proxy.address, shop.daemon.token, patience_s=10) as viewer,
    ):
        sending = asyncio.create_task(viewer.send(name, session=name))
        [request] = await pending(client, name)
        await asyncio.sleep(1.5)  # The quiet is what is being tested.
        await client.approve(request.id)
        assert (await sending).text == "Done"


async def test_a_stream_moves_to_the_next_replica(shop, client):
    name = shop.script(Call("refund", {"amount": 5}), "Done")
    await client.start(name, session=name)
    async with Proxy(shop.daemon.address) as second:
        async with Proxy(shop.daemon.address) as first:
            viewer = Client(f"127.0.0.1:{free_port()},{first.address}, {second.address}", shop.daemon.token)
            stream = viewer.watch(name, until_idle=True)
            events = [await anext(stream)]
            assert viewer.server == first.address
            [request] = await pending(client, name)
        await client.approve(request.id)
        async with viewer:
            events += [event async for event in stream]
            assert viewer.server == second.address

    assert stored(events) == await finished(client, name)


async def test_patience_with_a_lost_daemon_runs_out(shop):
    async with Proxy(shop.daemon.address) as proxy:
        client = Client(proxy.address, shop.daemon.token, patience_s=0.2)
        await client.whoami()
    async with client:
        with pytest.raises(UnreachableError, match=r"not back within 0\.2 s"):
            await client.whoami()
        assert not client.online
