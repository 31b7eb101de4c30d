"""kill -9 at the worst moments. Nobody asks the restarted daemon for anything."""

import pytest

from tests.support.daemon import eventually
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, logged, of_type, pending


async def test_a_model_stream_is_made_again_with_the_very_same_request(shop, client):
    hold = Hold()
    name = shop.script(Call("deploy"), Reply("All ", hold, "done."))
    await client.start(name, session=name)
    await hold.reached()

    shop.daemon.restart()
    await hold.reached(times=2)
    hold.release()

    log = await finished(client, name)
    _, broken, repeated = shop.requests(name)
    assert repeated.raw == broken.raw
    assert (log[-1].reason, log[-1].text) == ("stop", "All done.")
    assert shop.journal(name) == ["deploy"]


async def test_a_tool_that_was_running_is_reported_unknown_and_not_repeated(shop, client):
    name = shop.script(Call("deploy", {"gate": shop.new_gate()}), "I will check.")
    await client.start(name, session=name)
    await eventually(lambda: shop.journal(name))

    shop.daemon.restart()
    await eventually(lambda: len(shop.requests(name)) == 2)

    log = await finished(client, name)
    assert [result.status for result in of_type(log, "tool_result")] == ["unknown"]
    assert "may or may not have happened" in shop.requests(name)[1].tool_results[0].content
    assert shop.journal(name) == ["deploy"]


async def test_a_retry_safe_tool_runs_again_with_the_same_idempotency_key(shop, client):
    gate = shop.new_gate()
    name = shop.script(Call("lookup", {"gate": gate}), "Found.")
    await client.start(name, session=name)
    await eventually(lambda: shop.journal(name))

    shop.daemon.restart()
    await eventually(lambda: len(shop.journal(name)) == 2)
    shop.open_gate(gate)

    assert [result.content for result in of_type(await finished(client, name), "tool_result")] == ["found it"]
    assert len(set(shop.journal(name))) == 1


async def test_a_viewer_gets_each_event_once_across_a_restart(shop, client):
    name = shop.script(Call("refund", {"amount": 5}), "Refunded.")
    seen = []
    async for event in client.run(name, session=name):
        seen += [event] if hasattr(event, "seq") else []
        if event.type == "approval_request":
            shop.daemon.restart()
            await client.approve(event.id)

    assert seen == (await client.log(name))
    assert seen[-1].text == "Refunded."
    assert shop.journal(name) == ["refund 5 0"]


async def test_a_person_settles_an_unknown_outcome_or_has_it_run_again(shop, client):
    gate = shop.new_gate()
    recorded, repeated = (shop.script(Call("wire", {"gate": gate}), "Noted.") for _ in range(2))
    for name in (recorded, repeated):
        await client.start(name, session=name)
        await eventually(lambda name=name: shop.journal(name))

    shop.daemon.restart()
    [first], [second] = await pending(client, recorded), await pending(client, repeated)
    assert (first.kind, first.tool) == ("unknown_outcome", "wire")
    shop.daemon.restart()
    shop.open_gate(gate)
    await client.answer(first.id, "the bank shows transfer 77")
    await client.approve(second.id)

    await finished(client, recorded), await finished(client, repeated)
    assert "transfer 77" in shop.requests(recorded)[-1].tool_results[0].content
    assert shop.requests(repeated)[-1].tool_results[0].content == "wired"
    assert (shop.journal(recorded), shop.journal(repeated)) == (["wire"], ["wire", "wire"])


@pytest.mark.system
async def test_a_tool_that_blocks_for_three_leases_keeps_its_session(own_shop, start_daemon):
    options = own_shop.daemon_options(lease_ttl_s=1)
    owner, rival = [start_daemon(own_shop.config(), wait=False, **options) for _ in range(2)]
    owner.wait_until_ready(), rival.wait_until_ready()
    name = own_shop.script(Call("hog", {"seconds": 3}), "Done.")

    async with owner.client() as starter, rival.client() as viewer:
        await starter.start(name, session=name)
        result = await logged(viewer, name, "tool_result")

    assert (result.status, own_shop.journal(name)) == ("completed", ["hog"])
    assert not rival.logged("session taken over")
