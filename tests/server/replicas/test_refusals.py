"""A refusal means that nothing was applied, so nothing else may look like one."""

import pytest

from perdure.client import ClientError, LostEventsError
from perdure.storage import PostgresCheckpointer
from perdure.v1 import runs_pb2
from tests.support.daemon import Daemon
from tests.support.model_server import Call
from tests.support.shop_fixtures import of_type

BREAK_WRITES = """
create function broken() returns trigger language plpgsql as $$ begin raise 'broken'; end $$;
create trigger broken before insert on perdure.events execute function broken()
"""
BREAK_TOOL_CALLS = BREAK_WRITES.replace(
    " execute", " for each row when (new.kind = 'tool_call_start') execute"
)


async def test_a_run_is_not_refused_for_the_deletion_of_an_earlier_session_with_its_id(pair):
    name = pair.shop.script("One.")
    await pair.on_a.send(name, session=name)
    async with pair.on_a.watch(name) as viewer, await PostgresCheckpointer.connect(pair.database_url) as log:
        await anext(viewer)
        for _ in range(3):
            await log.delete(name)  # Behind the daemon's back, so that its feed is still the old session's.
            again = pair.shop.script(Call("deploy"), "Two.")
            assert (await pair.on_a.send(again, session=name)).text == "Two."
    assert pair.shop.journal(name) == ["deploy"] * 3


async def test_a_cursor_holds_only_for_the_very_event_that_it_was_taken_from(pair):
    async def watch(after_time):
        request = runs_pb2.WatchRequest(session=name, after_seq=2, after_time=after_time, until_idle=True)
        stream = pair.on_b._connection.stream(lambda link: link.runs.Watch(request, metadata=link.metadata()))
        return [event.seq async for response in stream for event in response.frame.events]

    name = pair.shop.script("One.")
    await pair.on_a.send(name, session=name)
    log = await pair.on_a.log(name)
    assert await watch(log[1].time) == await watch(0) == [event.seq for event in log[2:]]
    for other_time in (log[1].time + 0.001, -1, float("nan"), float("inf")):
        with pytest.raises(LostEventsError):
            await watch(other_time)


@pytest.mark.system
async def test_a_failure_inside_the_daemon_is_no_refusal(own_shop, database_url, storage_sql):
    daemon = Daemon(own_shop.folder / "daemon", database_url, own_shop.config(), **own_shop.daemon_options())
    await storage_sql.execute(BREAK_WRITES)
    try:
        async with daemon.start().client() as client:
            with pytest.raises(ClientError, match="Its log says more"):
                await client.start("Hello.")
    finally:
        daemon.kill()
    assert "broken" in daemon.logged("call failed")[0]["exception"]


@pytest.mark.system
async def test_a_run_whose_step_is_refused_ends_with_the_cause(
    own_shop, start_daemon, database_url, storage_sql
):
    daemon = start_daemon(own_shop.config(), database_url=database_url, **own_shop.daemon_options())
    await storage_sql.execute(BREAK_TOOL_CALLS)
    name = own_shop.script(Call("deploy"), "Done.")
    async with daemon.client() as client:
        assert (await client.send(name, session=name)).stop_reason == "error"
        [error] = of_type(await client.log(name), "error")
    assert "refused a statement: broken" in error.message and not own_shop.journal(name)
