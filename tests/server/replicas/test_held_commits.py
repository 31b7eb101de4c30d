"""What happens while the commit that ends a run is held up inside Postgres."""

import asyncio
import contextlib
import json

import asyncpg

from perdure.evals import follow_runs
from tests.support.daemon import eventually
from tests.support.model_server import Hold, Reply
from tests.support.shop_fixtures import finished, logged

HOLD_DONE = """
create function hold_done() returns trigger language plpgsql as $$
begin perform pg_advisory_xact_lock(8); return new; end $$;
create trigger hold_done after insert on perdure.events for each row
    when (new.kind = 'done' and new.session_key = {key}) execute function hold_done();
select pg_advisory_lock(8);
"""


@contextlib.asynccontextmanager
async def ending(pair, *later_replies):
    """Give a session on `a` whose `done` is written, but is committed only once the block is left."""
    hold = Hold()
    name = pair.shop.script(Reply("Slow.", hold), *later_replies)
    await pair.on_a.start(name, session=name)
    await hold.reached()
    sql = await asyncpg.connect(pair.database_url)
    try:
        key = await sql.fetchval("select key from perdure.sessions where id = $1", name)
        await sql.execute(HOLD_DONE.format(key=key))
        hold.release()
        await eventually(lambda: sql.fetch("select from pg_locks where objid = 8 and not granted"))
        yield name
    finally:
        await sql.execute("select pg_advisory_unlock_all()")
        await sql.execute("drop function if exists hold_done cascade")
        await sql.close()


async def test_the_recorder_does_not_skip_a_run_whose_end_was_overtaken(pair, tmp_path):
    async def next_answer():
        async for folder in folders:  # An earlier test may have left a run to end.
            for events in folder.rglob("events.json"):
                if (text := json.loads(events.read_text())[-1].get("text")) in ("Quick.", "Slow."):
                    return text

    async with contextlib.aclosing(follow_runs(pair.on_b, tmp_path)) as folders:
        first = asyncio.create_task(next_answer())
        async with ending(pair):
            await pair.on_b.send(pair.shop.script("Quick."))
            assert await first == "Quick."
        assert await next_answer() == "Slow."


async def test_a_steer_that_races_the_commit_that_ends_a_run_reaches_the_model_once(pair):
    async with ending(pair, "Seen.") as name:
        steering = asyncio.create_task(pair.on_b.steer(name, "Wait.", command_id="late"))
        assert (await pair.on_b.session(name)).status == "running"
    seq = await steering
    assert (await logged(pair.on_b, name, "done", 2)).text == "Seen."
    assert await pair.on_a.steer(name, "Wait.", command_id="late") == seq
    await finished(pair.on_a, name)
    assert [request.user_texts for request in pair.shop.requests(name)] == [[name], [name, "Wait."]]
