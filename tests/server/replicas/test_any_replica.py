"""Any replica takes any call, whichever one runs the session."""

import asyncio
import contextlib
import itertools

import asyncpg
import grpc
import pytest

from perdure.kernel import RefusedError
from perdure.v1 import relay_pb2, relay_pb2_grpc
from tests.server.replicas.pair import statuses, text_until
from tests.support.daemon import TOKEN, eventually
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import finished, logged, of_type, pending


async def test_a_viewer_elsewhere_gets_the_text_so_far_and_then_live_deltas(pair):
    first, second = Hold(), Hold()
    name = pair.shop.script(Reply("One ", "two ", first, "three ", second, "four."))
    await pair.on_a.start(name, session=name)
    await first.reached()

    async with pair.on_b.watch(name) as events:
        assert await text_until(events, "two ") == "One two "
        first.release()
        assert await text_until(events, "three ") == "three "
    second.release()
    assert (await finished(pair.on_b, name))[-1].text == "One two three four."


async def test_a_caller_elsewhere_learns_what_a_run_waits_for(pair):
    gate = pair.shop.new_gate()
    name = pair.shop.script(Call("deploy", {"gate": gate}), Call("refund", {"amount": 1}), "Done.")
    await pair.on_a.start(name, session=name)

    async with pair.on_b.watch(name, until="waiting") as events:
        async for event in events:
            if event.type == "tool_call_start":
                pair.shop.open_gate(gate)

    assert [request.tool for request in events.waiting.requests] == ["refund"]


async def test_a_viewer_elsewhere_gets_a_tasks_output_while_it_runs(pair):
    gate, name = pair.shop.new_gate(), pair.shop.script("Noted.")
    await pair.on_a.send(name, session=name)
    task = await pair.on_a.start_task(name, "lookup", {"gate": gate})

    output = ""
    async for update in pair.on_b.watch_task(name, task.task_id):
        output += update.output
        if output == "looking\n":
            pair.shop.open_gate(gate)
    assert output.startswith("looking\n") and update.task.status == "completed"


@pytest.mark.parametrize("token", ["", TOKEN], ids=["no token", "the admin's token"])
async def test_only_a_replica_may_use_the_relay(pair, token):
    async with grpc.aio.insecure_channel(pair.a.address, [("grpc.enable_http_proxy", 0)]) as channel:
        relay, metadata = relay_pb2_grpc.RelayServiceStub(channel), [("authorization", f"Bearer {token}")]
        for call in (
            relay.RelayDeltas(relay_pb2.RelayDeltasRequest(), metadata=metadata),
            relay.RelayOutput(relay_pb2.RelayOutputRequest(), metadata=metadata),
        ):
            assert (await call.code()).name == ("PERMISSION_DENIED" if token else "UNAUTHENTICATED")


async def test_a_cancel_through_another_replica_keeps_the_partial_text(pair):
    words = [f"w{n} " for n in range(20)]
    name = pair.shop.script(Reply(*words, Hold(), "never"))
    await pair.on_a.start(name, session=name)
    async with pair.on_b.watch(name) as events:
        await text_until(events, "w19 ")
    seq = await pair.on_b.cancel(name)

    log = await finished(pair.on_b, name)
    kept = of_type(log, "message")[-1]
    assert (kept.message.text, kept.interrupted) == ("".join(words), True)
    assert (log[seq - 1].type, log[-1].reason) == ("cancel_requested", "aborted")
    await eventually(lambda: pair.shop.requests(name)[0].disconnected)


async def test_a_cancel_through_another_replica_stops_a_running_subagent(pair):
    task = pair.shop.script(Call("deploy", {"gate": pair.shop.new_gate()}), "never")
    name = pair.shop.script(Call("subagent", {"agent": "helper", "prompt": task}), "never")
    await pair.on_a.start(name, session=name)
    child = (await logged(pair.on_b, name, "subagent_started")).session
    await eventually(lambda: pair.shop.journal(child))

    await pair.on_b.cancel(name)

    assert [(await logged(pair.on_b, each, "done")).reason for each in (name, child)] == ["aborted"] * 2
    assert len(pair.shop.requests(task)) == 1


async def test_a_viewer_that_keeps_changing_replica_gets_each_event_once(pair):
    name = pair.shop.script(*[Reply("Next ", "step.", Call("deploy"), pace_s=0.01)] * 12, "Done.")
    await pair.on_a.start(name, session=name)

    seen, clients = [], itertools.cycle([pair.on_b, pair.on_a])
    while not seen or seen[-1].type != "done":
        async with next(clients).watch(name, len(seen)) as events:
            async for event in events:
                if event.type == "text_delta":
                    break
                seen.append(event)
                if event.type in ("tool_result", "done"):
                    break

    assert seen == await pair.on_a.log(name)
    with pytest.raises(RefusedError, match="past the log's end"):
        await anext(pair.on_b.watch(name, len(seen) + 1))


async def test_a_switch_to_an_agent_that_the_owner_lacks_moves_the_run_and_loses_no_result(pair):
    name, gate = await pair.start_deploying(pair.on_b)
    await pair.on_a.reconfigure(name, agent="rare")
    pair.shop.open_gate(gate)

    log = await finished(pair.on_b, name)
    assert (statuses(log), log[-1].text) == (["completed"], "Done.")
    assert ["deploy" in request.tool_names for request in pair.shop.requests(name)] == [True, False]


async def test_an_answer_wakes_the_only_replica_with_the_agent_after_it_lost_its_listener(pair, postgres):
    name = pair.shop.script(Call("refund", {"amount": 5}), "Refunded.")
    await pair.on_a.start(name, session=name, agent="rare")
    [request] = await pending(pair.on_b, name)
    await eventually(lambda: pair.is_released(name))  # Waiting is free.
    approver = await pair.on_a.create_token(f"approver-{name}", ["view", "approve"])

    listeners = "from pg_stat_activity where datname = current_database() and query ilike 'listen%'"
    async with pair.b.client(approver.secret) as on_b:
        await on_b.whoami()
        assert (
            len(postgres.query(f"select pg_terminate_backend(pid) {listeners}", url=pair.database_url)) == 2
        )
        await on_b.approve(request.id)

    assert (await finished(pair.on_b, name))[-1].text == "Refunded."
    assert (await pair.on_b.send("Thanks.", session=name)).stop_reason == "stop"
    assert pair.shop.journal(name) == ["refund 5 0"]


@contextlib.asynccontextmanager
async def stalled(url, table, condition):
    """Hold up the commits that write such a row, and give a check for whether one is being held."""
    sql = await asyncpg.connect(url)
    await sql.execute(
        f"""
        create function stall() returns trigger language plpgsql
            as 'begin perform pg_advisory_xact_lock(7); return new; end';
        create trigger stall after insert or update on perdure.{table} for each row
            when ({condition}) execute function stall();
        select pg_advisory_lock(7)
        """
    )
    try:
        yield lambda: sql.fetch("select from pg_locks where objid = 7 and not granted")
    finally:
        await sql.execute("select pg_advisory_unlock(7)")
        await sql.execute("drop function stall cascade")
        await sql.close()


async def test_a_reader_across_sessions_does_not_skip_a_commit_that_was_overtaken(pair):
    slow, quick = (pair.shop.script(Call("refund", {"amount": 5}), "Done.") for _ in range(2))
    seen, changes = [], pair.on_b.watch_approvals()

    async def watch_until(session):
        while session not in seen:
            seen.extend(request.session for request in (await anext(changes)).opened)

    async with stalled(pair.database_url, "requests", f"new.id like '{slow}.%'") as is_held:
        await pair.on_a.start(slow, session=slow)
        await eventually(is_held)
        await pair.on_b.start(quick, session=quick)
        await watch_until(quick)
        assert slow not in seen
    await watch_until(slow)
    await changes.aclose()
    assert (seen.count(slow), seen.count(quick)) == (1, 1)


@pytest.mark.parametrize("replica", ["on_a", "on_b"])
async def test_a_viewer_who_comes_while_a_subagent_is_made_is_shown_its_request(pair, replica):
    child = pair.shop.script(Call("refund", {"amount": 5}), "Refunded.")
    name = pair.shop.script(Call("subagent", {"agent": "helper", "prompt": child}), "Done.")
    shown = []

    async with contextlib.AsyncExitStack() as attached:
        async with stalled(pair.database_url, "sessions", f"new.parent = '{name}'") as is_held:
            await pair.on_a.start(name, session=name)
            await eventually(is_held)
            viewer = getattr(pair, replica).converse(name, on_nested=shown.append)
            await attached.enter_async_context(viewer)
            async for event in viewer:
                if event.type == "subagent_started":
                    break
        [(request,)] = await eventually(lambda: shown)
        await viewer.approve(request.id)

    assert (await finished(pair.on_b, name))[-1].text == "Done."


async def test_one_command_sent_to_both_replicas_at_once_applies_once(pair):
    name = pair.shop.script(Call("deploy"), "Done.")
    sends = [client.start(name, session=name, command_id="once") for client in (pair.on_a, pair.on_b) * 3]
    assert len(set(await asyncio.gather(*sends))) == 1
    assert len(of_type(await finished(pair.on_b, name), "run_start")) == 1
    assert pair.shop.journal(name) == ["deploy"]


async def test_callers_that_hang_up_leave_no_session_stuck(pair):
    names = [pair.shop.script("Done.") for _ in range(20)]
    for n, name in enumerate(names):
        call = asyncio.create_task(pair.on_a.start(name, session=name, command_id=name))
        await asyncio.wait([call], timeout=n * 0.0005)
        call.cancel()
    for name in names:
        await pair.on_b.start(name, session=name, command_id=name)
        assert len(of_type(await finished(pair.on_b, name), "done")) == 1


async def test_a_session_erased_elsewhere_stops_and_its_id_can_be_used_again_at_once(pair):
    name, gate = await pair.start_deploying(pair.on_a)
    for _ in range(3):  # The notice of the erasure may arrive after the new session has begun.
        await pair.on_b.delete(name)
        await pair.on_a.start(name, session=name)
    pair.shop.open_gate(gate)

    log = await finished(pair.on_b, name)
    assert (statuses(log), len(of_type(log, "run_start"))) == (["completed"], 1)


async def test_a_workspace_follows_its_session_from_replica_to_replica(pair):
    read = Call("read_file", {"path": "a.txt"})
    write = lambda text: Call("write_file", {"path": "a.txt", "content": text})  # noqa: E731
    name = pair.shop.script(write("from a"), "Written.", read, write("from b"), "Changed.", read, "Read.")
    for client in (pair.on_a, pair.on_b, pair.on_a):
        await client.send(name, session=name)
        await eventually(lambda: pair.is_released(name))

    reads = [e.content for e in of_type(await pair.on_a.log(name), "tool_result") if e.name == "read_file"]
    assert "from a" in reads[0] and "from b" in reads[1]
    assert [path.read_text() for path in pair.b.data_dir.glob(f"workspaces/*/{name}/a.txt")] == ["from b"]


async def test_a_session_that_wrote_no_files_gets_a_fresh_workspace(pair):
    name = pair.shop.script("Hello.", Call("write_file", {"path": "a.txt", "content": "new"}), "Written.")
    await pair.on_a.send(name, session=name)
    await eventually(lambda: pair.is_released(name))

    assert (await pair.on_b.send("Write.", session=name)).text == "Written."
    assert [path.name for path in pair.b.data_dir.glob(f"workspaces/*/{name}/*")] == ["a.txt"]


async def test_a_run_stops_with_the_reason_where_the_log_lacks_a_file(pair):
    name = pair.shop.script(Call("read_file", {"path": "big.bin"}), "never")
    await pair.on_a.create_session(name)
    await pair.on_a.put_files(name, {"big.bin": b"x" * 1_100_000})
    await eventually(lambda: pair.is_released(name))

    result = await pair.on_b.send(name, session=name)

    assert result.stop_reason == "error" and "the log lacks the content of big.bin" in result.error


APPEND_RAW = """
with session as (
    update perdure.sessions set head = head + 1, wake_at = now() where id = $1 returning tenant, key, head
)
insert into perdure.events select key, now(), head, false, tenant, 'custom', $2 from session
"""


@pytest.mark.parametrize(
    ("body", "problem"), [(b"\xff\xff\xff", "damaged event"), (b"\xfa\x3e\x05\x0a\x03new", "newer perdure")]
)
async def test_a_bad_log_stops_its_own_session_with_a_reason_and_no_other(pair, postgres, body, problem):
    bad = pair.shop.script("Done.")
    await pair.on_a.send(bad, session=bad)
    await eventually(lambda: pair.is_released(bad))
    good, gate = await pair.start_deploying(pair.on_a)

    async with pair.on_a.watch(bad) as watcher:
        await anext(watcher)
        await asyncio.to_thread(postgres.query, APPEND_RAW, bad, body, url=pair.database_url)

        async def reason():
            return (await pair.on_b.session(bad)).problem

        assert problem in await eventually(reason)
    with pytest.raises(RefusedError, match=problem):
        await pair.on_b.steer(bad, "Hello?")
    due = "select wake_at is not null from perdure.sessions where id = $1"  # For a newer replica to claim.
    assert postgres.query(due, bad, url=pair.database_url)[0][0] == ("newer" in problem)
    pair.shop.open_gate(gate)
    assert statuses(await finished(pair.on_b, good)) == ["completed"]
    assert await pair.on_b.delete(bad) == [bad]
