"""One tenant's backlog does not keep another waiting, and whoever waits can see that."""

import asyncio
import json
import subprocess
from collections import Counter

import pytest

from perdure.server.sessions import shares
from tests.server.sessions.helpers import hazardous
from tests.support.daemon import PERDURE, eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished


async def tenant(daemon, name):
    async with daemon.client() as admin:
        return daemon.client((await admin.create_token("t", ["run"], tenant=name)).secret)


async def flood(shop, client, count):
    """Start runs that end when the returned gate opens."""
    gate = shop.new_gate()
    prompt = shop.script(Call("wait_for", {"gate": gate}), "Done.")
    for _ in range(count // 10):
        await asyncio.gather(*(client.start(prompt) for _ in range(10)))
    return gate


async def until_statuses(client, **wanted):
    async def are_as_wanted():
        return Counter(each.status for each in await client.sessions()) == wanted

    await eventually(are_as_wanted)


@pytest.mark.system
@pytest.mark.parametrize(("places", "runs", "running"), [(100, 210, 90), (2, 10, 1)])
async def test_a_tenant_with_a_backlog_leaves_room_for_another(own_shop, start_daemon, places, runs, running):
    daemon = start_daemon(**hazardous(own_shop, max_sessions=places))
    async with await tenant(daemon, "a") as a, await tenant(daemon, "b") as b:
        await b.send(own_shop.script("Hello."))  # Shares apply once the daemon has met a tenant.
        await until_statuses(b, idle=1)
        gate = await flood(own_shop, a, runs)
        await until_statuses(a, running=running, queued=runs - running)

        assert (await b.send(own_shop.script("At once."))).text == "At once."
        assert len(await a.sessions(status="queued")) == runs - running
        assert len(await a.sessions(status="running")) == running
        own_shop.open_gate(gate)
        await until_statuses(a, idle=runs)


@pytest.mark.system
async def test_places_that_come_free_go_to_the_tenant_that_has_fewest(own_shop, start_daemon):
    daemon = start_daemon(**hazardous(own_shop, max_sessions=100))
    async with await tenant(daemon, "a") as a, await tenant(daemon, "b") as b:
        first = await flood(own_shop, a, 90)
        await until_statuses(a, running=90)
        await flood(own_shop, a, 100)  # All of these have been due for longer than any of b's.
        await flood(own_shop, b, 100)
        await until_statuses(b, running=9, queued=91)
        own_shop.open_gate(first)

        async def are_even():
            counts = [len(await each.sessions(status="running")) for each in (a, b)]
            return len(await a.sessions(status="idle")) == 90 and min(counts) >= 40 and sum(counts) >= 94

        await eventually(are_even)
        async with await tenant(daemon, "c") as c:
            assert (await c.send(own_shop.script("At once."))).text == "At once."


@pytest.mark.system
async def test_a_sole_tenant_gets_every_place_and_sees_what_is_queued(own_shop, start_daemon):
    daemon = start_daemon(**hazardous(own_shop, max_sessions=10))
    async with daemon.client() as client:
        gate, last = await flood(own_shop, client, 10), own_shop.new_gate()
        await until_statuses(client, running=10)
        name = own_shop.script(Call("wait_for", {"gate": last}), "Done.")
        await client.start(name, session=name)
        await until_statuses(client, running=10, queued=1)
        [listed] = daemon.cli("sessions", "--status", "queued", "--json").stdout.splitlines()
        assert {"id": name, "status": "queued"}.items() <= json.loads(listed).items()
        assert daemon.cli("sessions").stdout.count("queued") == 1
        with subprocess.Popen([*PERDURE, "watch", name], env=daemon.env, stderr=subprocess.PIPE) as watching:
            assert any(b"The run is queued" in line for line in watching.stderr)
            watching.kill()

        seen = []
        async for change in client.watch_sessions(active_after=0):
            seen += [each.status for each in change.changed if each.id == name]
            if seen[-1:] == ["queued"]:
                own_shop.open_gate(gate)
            elif seen:
                break
        assert (seen[0], seen[-1]) == ("queued", "running")
        own_shop.open_gate(last)
        assert (await finished(client, name))[-1].text == "Done."


@pytest.mark.parametrize("capacity", [1, 2, 3, 10, 11, 1000])
def test_whoever_has_no_place_gets_a_free_one_and_nobody_takes_them_all(capacity):
    assert all(1 <= shares.share_of(0, free, capacity) <= free for free in range(1, capacity + 1))
    assert shares.share_of(0, 0, capacity) == 0
    held = 0
    while places := shares.share_of(held, capacity - held, capacity):
        held += places
    assert min(0.9 * capacity, max(capacity - 1, 1)) <= held <= max(capacity - 1, 1)


def test_places_that_all_come_free_at_once_are_shared_evenly():
    held = Counter(a=0, b=9)
    while (offer := shares.offer(held, 100 - held.total(), 100)).slots:
        if not (takers := [tenant for tenant in held if tenant not in offer.barred]):
            break
        held[min(takers, key=held.get)] += offer.slots
    assert min(held.values()) >= 44 and held.total() >= 94
