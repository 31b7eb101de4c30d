"""A heartbeat is no event, so it must not move a stream's cursor."""

from types import SimpleNamespace

from perdure.client import Client
from perdure.kernel import Event
from tests.client.proxy import Proxy
from tests.support.daemon import eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished


class Tap(Proxy):
    """Keeps all that passes through."""

    passed = b""

    async def _pump(self, reader, writer, idle_limit_s=None):
        async def read(size):
            data = await reader.read(size)
            self.passed += data
            return data

        await super()._pump(SimpleNamespace(read=read), writer, idle_limit_s)


async def test_a_stream_that_is_cut_after_heartbeats_misses_nothing_on_another_replica(pair):
    name, seen = pair.shop.script(Call("refund", {"amount": 5}), Call("deploy"), "Done."), []
    await pair.on_a.start(name, session=name)
    async with Tap(pair.a.address) as tap, Client(f"{tap.address},{pair.b.address}", pair.a.token) as viewer:
        async for event in viewer.watch(name, until_idle=True):
            seen += [event] if isinstance(event, Event) else []
            if event.type == "approval_request":
                tap.passed = b""
                await eventually(lambda: tap.passed.count(name.encode()) >= 2)  # Each frame names it.
                await tap.__aexit__()
                await pair.on_a.approve(event.id)

    assert seen == (await finished(pair.on_b, name))[: len(seen)] and seen[-1].text == "Done."
