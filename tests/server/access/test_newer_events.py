"""A log that a newer version wrote to."""

import pytest

from perdure.kernel import RefusedError
from perdure.kernel.events import UnknownEvent
from perdure.storage import Database, PostgresCheckpointer
from tests.support.shop_fixtures import finished, of_type

NEWER_KIND = b"\xfa\x3e\x05\x0a\x03new"  # Field 1007 of Event.


async def test_it_stays_readable_and_runs_on_unless_the_new_event_affects_state(shop, client):
    session = shop.script("Done.")

    async def run_then_append(event):
        await client.start(session, session=session)
        await finished(client, session)
        async with await Database.connect(shop.database_url) as database:
            return await PostgresCheckpointer(database, "default").append(session, [event])

    await run_then_append(UnknownEvent(informational=True, body=NEWER_KIND))
    seq = await run_then_append(UnknownEvent(body=NEWER_KIND))

    log = await finished(client, session)
    assert [done.reason for done in of_type(log, "done")] == ["stop"] * 2
    assert [event.body for event in of_type(log, "unknown")] == [NEWER_KIND] * 2
    assert (await client.session(session)).head == (await client.state(session)).seq == seq

    with pytest.raises(RefusedError, match=f"event {seq} was written by a newer perdure; upgrade to run"):
        await client.start("More?", session=session)
    assert await client.log(session) == log and len(shop.requests(session)) == 2

    fork = await client.fork(session, seq - 1)
    await client.start("More?", session=fork.session)
    assert of_type(await finished(client, fork.session), "done")[-1].run == 3
    await client.delete(session)
