"""Time travel, repair and deletion."""

import asyncio

import asyncpg
import pytest

from perdure.kernel import RefusedError
from perdure.storage import Database, check_projections, rebuild_projections
from tests.support.daemon import eventually
from tests.support.model_server import Call, Hold, HttpError, Reply
from tests.support.shop_fixtures import finished, logged, of_type, pending, with_and_without_a_crash


def write(content):
    return Call("write_file", {"path": "note.txt", "content": content})


def workspace(daemon, session):
    return daemon.data_dir / "workspaces" / "default" / session


@with_and_without_a_crash
async def test_a_fork_from_the_middle_of_a_call_is_idle_and_repeats_nothing(shop, client, crash):
    name = shop.script([Call("deploy"), Call("refund", {"amount": 1})], "Carried on.")
    await client.start(name, session=name)
    await pending(client, name)
    await logged(client, name, "tool_result")
    at = of_type(await client.log(name), "tool_result")[0].seq - 1
    assert (await client.state(name, at)).run_open

    fork = (await client.fork(name, at, command_id="f")).session
    if crash:
        shop.daemon.restart()

    assert (await client.fork(name, at, command_id="f")).session == fork
    assert (await client.fork(fork, at, command_id="f")).session != fork  # The same id, for another source.
    assert ((await client.session(fork)).status, await client.approvals(session=fork)) == ("idle", [])
    await client.delete(name)
    assert (await client.send("go on", session=fork)).text == "Carried on."
    assert len(shop.requests(name)[-1].tool_results) == 2
    assert shop.journal(fork) == []


@with_and_without_a_crash
async def test_a_rewind_adds_an_event_and_restores_files_only_when_asked(shop, client, crash):
    name = shop.script(write("one"), "Wrote one.", write("two"), "Wrote two.")
    await client.send(name, session=name)
    first = await client.log(name)
    await client.send("again", session=name)
    both, note = await client.log(name), workspace(shop.daemon, name) / "note.txt"

    await client.rewind(name, len(first))
    assert note.read_text() == "two"
    await client.rewind(name, len(first), restore_files=True)
    fork = (await client.fork(name, len(both), restore_files=True)).session
    if crash:
        shop.daemon.restart()

    assert (note.read_text(), (workspace(shop.daemon, fork) / "note.txt").read_text()) == ("one", "two")
    assert (await client.state(name)).entries == (await client.state(name, len(first))).entries
    await client.send("another way", session=name)
    assert shop.requests(name)[-1].user_texts == [name, "another way"]
    assert (await client.log(name))[: len(both)] == both


async def test_a_busy_session_cannot_be_rewound_nor_any_session_past_its_end(shop, client):
    name = shop.script(Call("refund", {"amount": 1}))
    await client.start(name, session=name)
    await pending(client, name)

    for seq, code in [(1, "busy"), (999, "invalid"), (0, "invalid")]:
        with pytest.raises(RefusedError) as refused:
            await client.rewind(name, seq)
        assert refused.value.code == code
    await client.cancel(name)


@with_and_without_a_crash
async def test_hiding_a_poisoned_event_lets_a_broken_session_go_on(shop, client, crash):
    def picky(request):
        return HttpError(400, "cannot read that") if b"POISON" in request.raw else "Fine."

    name = shop.script(picky)
    await client.send(name, session=name)
    broken = [await client.send(text, session=name) for text in ("POISON", "hello?")]
    # The fourth request tried the two messages from the user as one.
    assert ([result.stop_reason for result in broken], len(shop.requests(name))) == (["error"] * 2, 4)
    [poison] = [
        event for event in of_type(await client.log(name), "message") if event.message.text == "POISON"
    ]

    await client.hide(name, poison.seq)
    if crash:
        shop.daemon.restart()

    assert (await client.send("now?", session=name)).text == "Fine."


@with_and_without_a_crash
async def test_compaction_on_demand_follows_instructions_and_is_paid_for_once(shop, client, crash):
    name, hold = shop.script("A long answer. " * 50), Hold()
    for text in [name, *(f"question {number}" for number in range(6))]:
        await client.send(text, session=name)
    summaries = []

    def summarise(request):
        summaries.append(request)
        return Reply(hold, "THE SUMMARY")

    with shop.replying("keep the order numbers", summarise):
        await client.compact(name, "keep the order numbers")
        await hold.reached()
        if crash:
            shop.daemon.restart()
        hold.release()
        compaction = await logged(client, name, "compaction")
        if crash:
            shop.daemon.restart()
        await client.send("and now?", session=name)

    assert (compaction.reason, len(summaries)) == ("requested", 1 + crash)
    assert compaction.tokens_after < compaction.tokens_before
    assert b"THE SUMMARY" in shop.requests(name)[-1].raw


@with_and_without_a_crash
async def test_a_session_switches_model_or_agent_between_turns(shop, client, crash):
    name = shop.script("Hello.")
    await client.send(name, session=name)
    with pytest.raises(RefusedError, match="openai:second"):
        await client.reconfigure(name, model="openai:elsewhere")

    await client.reconfigure(name, model="openai:second")
    if crash:
        shop.daemon.restart()
    await client.send("two", session=name)
    await client.reconfigure(name, agent="helper")
    await client.send("three", session=name)

    sent = [(request.model, request.system) for request in shop.requests(name)]
    assert sent == [("scripted", ""), ("second", ""), ("scripted", "You help.")]
    assert len(of_type(await client.log(name), "configured")) == 3


@with_and_without_a_crash
async def test_deleting_erases_bodies_workspace_and_children_and_ends_viewers(shop, client, postgres, crash):
    child = shop.script(Call("refund", {"amount": 1}))
    big = Call("awkward", {"kind": "big", "size": 400_000})
    name = shop.script([write("x"), big], Call("subagent", {"agent": "helper", "prompt": child}))
    await client.start(name, session=name)
    [request] = await pending(client, name)
    [[key]] = postgres.query("select key from perdure.sessions where id = $1", name, url=shop.database_url)
    viewer = client.watch(name)
    await anext(viewer)

    assert sorted(await client.delete(name)) == sorted([name, request.session])
    if crash:
        shop.daemon.restart()

    with pytest.raises(RefusedError) as refused:
        [event async for event in viewer]
    assert refused.value.code == "not_found"
    assert not workspace(shop.daemon, name).exists()
    assert request not in await client.approvals()
    for table in ("events", "bodies"):
        assert not postgres.query(
            f"select from perdure.{table} where session_key = $1", key, url=shop.database_url
        )
    assert (await client.start(name, session=name)).seq == 1
    await client.delete(name)


_HOLD_ERASURES = """
select pg_advisory_lock(1);
create function hold() returns trigger language plpgsql as
    'begin perform pg_advisory_xact_lock_shared(1); return null; end';
create trigger midway after delete on perdure.events for each row when (old.session_key = {midway})
    execute function hold();
create constraint trigger committing after delete on perdure.events initially deferred
    for each row when (old.session_key = {committing}) execute function hold();
"""
_HELD = """
select count(*) = 1 from pg_locks where locktype = 'advisory' and mode = 'ShareLock' and not granted
    and classid = 0 and objid in (1, 2)
    and database = (select oid from pg_database where datname = current_database())
"""


@pytest.mark.system
@pytest.mark.parametrize("moment", ["midway", "committing"])
async def test_an_erasure_that_a_kill_cuts_short_leaves_all_of_a_session_or_nothing(shop, client, moment):
    name = shop.script(write("x"), "Done.")
    await client.send(name, session=name)
    log, sql = await client.log(name), await asyncpg.connect(shop.database_url)
    try:
        key = await sql.fetchval("select key from perdure.sessions where id = $1", name)
        await sql.execute(_HOLD_ERASURES.format(**{"midway": 0, "committing": 0, moment: key}))
        erasure = asyncio.gather(client.delete(name), return_exceptions=True)
        await eventually(lambda: sql.fetchval(_HELD))
        shop.daemon.kill()
        erasure.cancel()
    finally:
        await sql.execute("select pg_advisory_unlock_all(); drop function if exists hold cascade")
        await sql.close()
    assert workspace(shop.daemon, name).exists()

    shop.daemon.start()
    await eventually(lambda: not any((shop.daemon.data_dir / "erasing").iterdir()))

    if moment == "midway":
        assert await client.log(name) == log
        assert (workspace(shop.daemon, name) / "note.txt").read_text() == "x"
        assert await client.delete(name) == [name]
    assert name not in [it.id for it in await client.sessions(search=name)]
    assert not workspace(shop.daemon, name).exists()


_HOLD_SUBAGENTS = """
select pg_advisory_lock(2);
create function hold() returns trigger language plpgsql as
    'begin perform pg_advisory_xact_lock_shared(2); return null; end';
create trigger starting after insert on perdure.sessions for each row when (new.parent <> '')
    execute function hold();
"""


async def test_a_subagent_that_starts_as_its_parent_is_erased_goes_too(shop, client):
    errand = shop.script(write("x"), "Done.")
    name = shop.script(Call("subagent", {"agent": "helper", "prompt": errand}))
    sql = await asyncpg.connect(shop.database_url)
    try:
        await sql.execute(_HOLD_SUBAGENTS)
        await client.start(name, session=name)
        await eventually(lambda: sql.fetchval(_HELD))
        [started] = of_type(await client.log(name), "subagent_started")
        assert await client.delete(name) == [name]
        await sql.execute("select pg_advisory_unlock_all(); drop function hold cascade")  # The child is in.
        await eventually(
            lambda: sql.fetchval("select count(*) = 0 from perdure.sessions where parent = $1", name)
        )
    finally:
        await sql.execute("select pg_advisory_unlock_all(); drop function if exists hold cascade")
        await sql.close()
    assert not shop.requests(errand) and not workspace(shop.daemon, started.session).exists()


async def test_sessions_past_the_retention_age_are_erased_unless_they_wait(own_shop, start_daemon):
    daemon = start_daemon(own_shop.config(), **own_shop.daemon_options(retention_days=0.5 / 86_400))
    waiting, old = own_shop.script(Call("refund", {"amount": 1})), own_shop.script(write("x"), "Done.")
    async with daemon.client() as client:
        await client.start(waiting, session=waiting)
        await pending(client, waiting)
        await client.send(old, session=old)

        await eventually(lambda: daemon.logged("session expired"))

        assert [session.id for session in await client.sessions()] == [waiting]
    assert not workspace(daemon, old).exists()


async def test_projections_dropped_and_rebuilt_come_out_the_same(shop, client, postgres):
    child = shop.script(Call("refund", {"amount": 1}), "Refunded.")
    names = [shop.script(Call("subagent", {"agent": "helper", "prompt": child}), "Done.") for _ in range(3)]
    for name in names:
        await client.start(name, session=name)
    requests = [(await pending(client, name))[0] for name in names]
    await client.approve(requests[0].id)
    await client.cancel(names[1])
    await client.fork(names[2], 5)
    await finished(client, names[0]), await finished(client, names[1])
    assert shop.daemon.stop() == 0
    before = postgres.query(_PROJECTIONS, url=shop.database_url)

    postgres.query("delete from perdure.requests", url=shop.database_url)
    blanks = "title = '', agent = '', runs = 0, pending = 0, input_tokens = 0, parent = ''"
    postgres.query(f"update perdure.sessions set {blanks}", url=shop.database_url)
    async with await Database.connect(shop.database_url) as database:
        assert await check_projections(database)
        await rebuild_projections(database)

    assert postgres.query(_PROJECTIONS, url=shop.database_url) == before


_PROJECTIONS = """
select (to_jsonb(s) - 'indexed_at' - 'metered_at')::text from perdure.sessions s
union all select to_jsonb(r)::text from perdure.requests r order by 1
"""


async def test_a_page_of_the_log_can_be_of_some_types_only(shop, client):
    name = shop.script("Hello.")
    for text in (name, "Again."):
        await client.send(text, session=name)
    wanted = [event for event in await client.log(name) if event.type in ("run_start", "done")]
    page = await client.log_page(name, wanted[0].seq, 2, types=["run_start", "done"])
    assert list(page.events) == wanted[1:3]
    with pytest.raises(RefusedError, match="no type of event 'rewind'"):
        await client.log_page(name, types=["rewind"])
