"""Sessions that kill their daemon are stopped, and no others are."""

import asyncio

import pytest

from perdure.client import Client
from tests.server.sessions.helpers import hazardous, supervised
from tests.support.daemon import TOKEN, eventually
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, logged, of_type

pytestmark = [pytest.mark.system, pytest.mark.timeout(400)]

PATIENT = {"patience_s": 300}
POISONS = {
    "another tool between": [Call("nop"), Call("die")],
    "another tool beside": [Call("nop"), Reply(Call("pause", {"tag": "", "seconds": 0.1}), Call("die"))],
    "other arguments between": [Call("parse", {"file": "good"}), Call("parse", {"file": "bad"})],
}


async def start_bystanders(shop, client):
    """Each needs longer for any progress than a daemon lives beside the culprit."""
    pauses = [Call("pause", {"tag": f"step {n}", "seconds": 1}) for n in range(12)]
    names = [shop.script(*pauses, "Done."), shop.script(Reply(*["word "] * 30, pace_s=0.1))]
    for name in names:
        await client.start(name, session=name)
    return names


async def start_poison(shop, client, steps):
    hold = Hold()  # So that the daemon lives to acknowledge the start.
    name = shop.script(Reply(hold, Call("nop")), *steps * 24, "Done.")
    await client.start(name, session=name)
    hold.release()
    return name


async def assert_condemned(client, name, tool):
    log = await finished(client, name)
    [error] = of_type(log, "error")
    assert (log[-1].reason, error.kind) == ("error", "CrashLoop") and tool in error.message


async def assert_unharmed(shop, client, names):
    assert [(await finished(client, name))[-1].reason for name in names] == ["stop"] * len(names)
    effects = [line for line in shop.journal("pauses") if line]
    assert len(effects) == len(set(effects))


@pytest.mark.parametrize("steps", POISONS.values(), ids=POISONS)
async def test_harmless_calls_do_not_hide_the_culprit(own_shop, start_daemon, steps):
    daemon = start_daemon(**hazardous(own_shop))
    async with daemon.client(**PATIENT) as client, supervised(daemon) as deaths:
        bystanders = await start_bystanders(own_shop, client)
        poison = await start_poison(own_shop, client, steps)
        await assert_condemned(client, poison, "parse" if steps[0].name == "parse" else "die")
        await assert_unharmed(own_shop, client, bystanders)
        assert (await client.send(own_shop.script("Fine."))).text == "Fine."
    assert len(deaths) <= 10
    assert [line["session"] for line in daemon.logged("session keeps killing its daemon")] == [poison]


async def test_a_culprit_that_moves_between_replicas_is_found(own_shop, start_daemon):
    daemons = [start_daemon(**hazardous(own_shop, lease_ttl_s=2)) for _ in range(2)]
    async with (
        Client(",".join(daemon.address for daemon in daemons), TOKEN, **PATIENT) as client,
        supervised(*daemons) as deaths,
    ):
        bystanders = await start_bystanders(own_shop, client)
        poison = await start_poison(own_shop, client, POISONS["another tool between"])
        await assert_condemned(client, poison, "die")
        await assert_unharmed(own_shop, client, bystanders)
    assert len(deaths) <= 10


async def test_a_bystander_in_a_long_tool_dies_each_time_and_is_not_condemned(own_shop, start_daemon):
    daemon, gate = start_daemon(**hazardous(own_shop)), own_shop.new_gate()
    bystander = own_shop.script(Call("wait_for", {"gate": gate}), "Done.")
    async with daemon.client(**PATIENT) as client, supervised(daemon) as deaths:
        await client.start(bystander, session=bystander)
        await logged(client, bystander, "tool_call_start")
        poison = await start_poison(own_shop, client, POISONS["another tool between"])
        await assert_condemned(client, poison, "die")
        own_shop.open_gate(gate)
        await assert_unharmed(own_shop, client, [bystander])
    assert len(deaths) <= 10


async def test_a_culprit_that_outlasts_its_first_isolation_gets_a_longer_one(
    own_shop, start_daemon, postgres, database_url
):
    daemon = start_daemon(**hazardous(own_shop))
    name = own_shop.script(Call("die_later", {"seconds": 12}))
    async with daemon.client(**PATIENT) as client:
        await client.start(name, session=name)
        await logged(client, name, "tool_call_start")
        daemon.kill()
        postgres.query("update perdure.sessions set takeovers = 4", url=database_url)  # To save a minute.
        async with supervised(daemon.start()) as deaths:
            await assert_condemned(client, name, "die_later")
    assert len(deaths) == 2


async def test_a_busy_replica_hands_its_sessions_over_for_a_trial_and_takes_them_back(
    own_shop, start_daemon, postgres, database_url
):
    dead, busy = (start_daemon(**hazardous(own_shop, lease_ttl_s=2)) for _ in range(2))
    gate, hold = own_shop.new_gate(), Hold()
    suspect = own_shop.script(Call("wait_for", {"gate": gate}), "Cleared.")
    talker = own_shop.script(Reply(hold, "Done."))
    async with dead.client() as first, busy.client() as client:
        await first.start(suspect, session=suspect)
        await logged(first, suspect, "tool_call_start")
        await client.start(talker, session=talker)
        await hold.reached()
        postgres.query("update perdure.sessions set takeovers = 4 where id = $1", suspect, url=database_url)
        dead.kill()

        await logged(client, suspect, "tool_call_start", 2)
        assert [each.id for each in await client.sessions(status="queued")] == [talker]
        hold.release()
        own_shop.open_gate(gate)
        assert [(await finished(client, name))[-1].text for name in (suspect, talker)] == [
            "Cleared.",
            "Done.",
        ]


async def test_a_lone_session_that_makes_progress_survives_any_number_of_kills(own_shop, start_daemon):
    daemon = start_daemon(**hazardous(own_shop))
    pairs = [(f"quick {n}", 0, f"slow {n}", 600) for n in range(8)]
    steps = [Call("pause", {"tag": p[i], "seconds": p[i + 1]}) for p in pairs for i in (0, 2)]
    name = own_shop.script(*steps, "Done.")
    async with daemon.client(**PATIENT) as client:
        await client.start(name, session=name)
        for _, _, slow, _ in pairs:
            await eventually(lambda slow=slow: slow in own_shop.journal("pauses"))
            await asyncio.to_thread(daemon.restart)
        await assert_unharmed(own_shop, client, [name])
