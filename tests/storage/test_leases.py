import asyncio
import time

import pytest

from perdure.kernel import events as e
from perdure.kernel.types.errors import CheckpointConflictError, LeaseLost
from perdure.storage import Database, PostgresCheckpointer
from perdure.storage.erasure import erase
from perdure.storage.queries.listings import get_session
from perdure.storage.replicas.replica import Replica
from tests.support.storage_fixtures import owned_lease, until

AGENTS = ["support"]


async def test_a_command_makes_a_session_due_for_replicas_that_have_its_agent(start_replica):
    a, b = await start_replica("a:1"), await start_replica("b:1")
    command = a.lease("default", "s")
    await command.append("s", [e.SessionCreated("support")], 0)
    assert command.epoch is None and await a.owner_address("default", "s") is None
    assert await a.claim(["billing"], 10) == []
    [lease] = await b.claim(AGENTS, 10)
    assert (lease.tenant, lease.session, lease.takeovers) == ("default", "s", 0)
    assert await a.claim(AGENTS, 10) == await b.claim(AGENTS, 10) == []
    assert await a.owner_address("default", "s") == "b:1"


async def test_a_library_session_is_never_due(start_replica, storage_database):
    await PostgresCheckpointer(storage_database).append("s", [e.SessionCreated("support"), e.RunStart(1)])
    assert await (await start_replica()).claim([*AGENTS, ""], 10) == []


async def test_racing_replicas_never_claim_the_same_session(start_replica):
    replicas = [await start_replica() for _ in range(4)]
    sessions = [f"s{n:02}" for n in range(60)]
    created = [e.SessionCreated("support")]
    await asyncio.gather(*[replicas[0].lease("default", s).append(s, created, 0) for s in sessions])
    claims = await asyncio.gather(*[replica.claim(AGENTS, 7) for replica in replicas * 3])
    assert max(map(len, claims)) == 7
    assert sorted(lease.session for claim in claims for lease in claim) == sessions


async def test_a_command_does_not_disturb_a_live_owner(start_replica):
    owner = await owned_lease(await start_replica())
    command = (await start_replica()).lease("default", "s")
    command.wants_claim = True
    await command.append("s", [e.Custom("steer")], 1)
    assert command.epoch is None
    with pytest.raises(CheckpointConflictError):
        await owner.append("s", [e.Custom("step")], 1)
    assert await owner.append("s", [e.Custom("step")], 2) == 3


async def test_a_release_loses_to_a_command_that_came_first(start_replica):
    replica = await start_replica()
    lease = await owned_lease(replica)
    await replica.lease("default", "s").append("s", [e.Custom("answer")], 1)
    assert not await lease.release(1, None) and lease.epoch
    assert await lease.release(2, None) and lease.epoch is None
    assert await replica.claim(AGENTS, 10) == []


async def test_a_released_session_is_due_at_its_deadline(start_replica):
    replica = await start_replica()
    await (await owned_lease(replica, "later")).release(1, time.time() + 3600)
    await (await owned_lease(replica, "soon")).release(1, time.time() + 0.1)
    assert [lease.session for lease in await until(lambda: replica.claim(AGENTS, 10))] == ["soon"]


async def test_a_silent_replica_is_taken_over_and_fenced_even_at_the_right_head(start_replica):
    a, b = await start_replica("a:1", 0.3), await start_replica("b:1", 1.0)
    old = await owned_lease(a)
    await a._heartbeat.stop()  # As if frozen.
    assert not a.valid
    [new] = await until(lambda: b.claim(AGENTS, 10))
    assert new.epoch > old.epoch and new.takeovers == 1
    for late in (old.append("s", [e.ToolCallStart("c1")], 1), old.release(1, None), old.stop("mine")):
        with pytest.raises(LeaseLost):
            await late
    await old.save_snapshot("s", "v1", 1, b"stale")
    assert await new.load_snapshot("s", "v1") is None
    assert await new.append("s", [e.Custom("step")], 1) == 2


async def test_a_blocked_event_loop_does_not_cost_the_lease(start_replica, postgres, database_url):
    replica = await start_replica("a:1", 1.0)
    lease = await owned_lease(replica)
    expiry = "select extract(epoch from expires_at)::float8 from perdure.replicas"
    first = postgres.query(expiry, url=database_url)[0][0]
    while postgres.query(expiry, url=database_url)[0][0] < first + 1.5:  # Never yields to the loop.
        time.sleep(0.2)
    assert await lease.append("s", [e.ToolResult("c1", "t", "done")], 1) == 2


async def test_a_replica_that_was_taken_for_dead_rejoins_without_its_sessions(start_replica, storage_sql):
    lost = asyncio.Event()
    replica = await start_replica("a:1", 1.0, on_lost=lost.set)
    lease, first_id = await owned_lease(replica), replica.id
    await storage_sql.execute("delete from perdure.replicas")
    with pytest.raises(LeaseLost):
        await lease.append("s", [e.Custom("late")], 1)
    await lost.wait()
    [again] = await until(lambda: replica.claim(AGENTS, 10))
    assert replica.id != first_id and again.epoch > lease.epoch
    await until(lambda: replica.valid)


async def test_restarts_in_one_folder_take_over_at_once_and_count_until_progress(start_replica):
    async def restart():
        replica = await start_replica("a:1", 600, "folder")
        await replica._heartbeat.stop()  # It will be killed, and so must not rejoin.
        return replica

    await owned_lease(await restart())
    counts = []
    for status in ("unknown", "unknown", "completed", "unknown"):
        [lease] = await (await restart()).claim(AGENTS, 10)
        counts.append(lease.takeovers)
        await lease.append("s", [e.ToolResult("c1", "t", "", status)])
    assert counts == [1, 2, 3, 1]


async def test_a_replica_that_leaves_hands_its_sessions_over_cleanly(start_replica, database_url):
    async with await Database.connect(database_url) as database, Replica(database) as leaver:
        await owned_lease(leaver)
    [lease] = await (await start_replica()).claim(AGENTS, 10)
    assert lease.takeovers == 0


async def test_the_owner_of_an_erased_session_cannot_write_to_its_namesake(start_replica, storage_database):
    replica = await start_replica()
    old = await owned_lease(replica)
    await erase(storage_database, "default", "s")
    with pytest.raises(LeaseLost):
        await old.append("s", [e.Custom("late")], 1)
    await owned_lease(replica)
    with pytest.raises(LeaseLost):
        await old.append("s", [e.Custom("late")], 1)


async def test_a_stopped_session_shows_its_problem_until_the_next_command(start_replica, storage_database):
    replica = await start_replica()
    await (await owned_lease(replica)).stop("it needs a newer perdure")
    assert (await get_session(storage_database, "default", "s")).problem == "it needs a newer perdure"
    assert await replica.claim(AGENTS, 10) == []
    await replica.lease("default", "s").append("s", [e.Custom("again")], 1)
    assert (await get_session(storage_database, "default", "s")).problem == ""
    assert len(await replica.claim(AGENTS, 10)) == 1


async def test_a_claim_whose_caller_was_cancelled_is_not_left_stranded(start_replica, storage_database):
    replica = await start_replica()
    claiming = asyncio.create_task(owned_lease(replica))
    storage_database.on_commit.append(lambda *_: claiming.cancel())
    await asyncio.wait([claiming])
    assert claiming.cancelled()
    assert [lease.session for lease in await replica.claim(AGENTS, 10)] == ["s"]
    assert await replica.claim(AGENTS, 10) == []
