"""A `perdure worker` process that is stopped, killed or frozen, or whose daemon is."""

import asyncio
import signal

import pytest

from perdure.v1.executors_pb2 import HeartbeatRequest
from tests.support.daemon import agent_table, eventually
from tests.support.fault_proxy import FaultProxy
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, of_type, pending


async def begin(yard, *calls):
    session = yard.script(list(calls), "Done.")
    await yard.client.start(session, session=session)
    await eventually(lambda: len(yard.journal(session)) == len(calls))
    return session


async def results(yard, session):
    return {
        it.name: (it.status, it.content)
        for it in of_type(await finished(yard.client, session), "tool_result")
    }


async def test_it_serves_a_modules_own_functions_and_drains_on_sigterm(yard, start_worker):
    worker, gate = await start_worker(), yard.new_gate()
    assert worker.greeting == "Serving charge, balance, wire, hog to the pool billing.\n"
    session = await begin(yard, Call("charge", {"amount": 5, "gate": gate}))

    worker.send_signal(signal.SIGTERM)
    assert (await asyncio.to_thread(worker.stderr.readline)).startswith("Draining")
    yard.open_gate(gate)

    assert await results(yard, session) == {"charge": ("completed", "charged 5")}
    assert await asyncio.to_thread(worker.wait, 30) == 0
    assert (await yard.client.pools())[0].workers == ()


@pytest.mark.system
async def test_after_a_kill_only_a_retry_safe_call_runs_again(yard, start_worker):
    worker, gate = await start_worker(), yard.new_gate()
    session = await begin(yard, Call("charge", {"amount": 5, "gate": gate}), Call("balance", {"gate": gate}))
    worker.kill()
    worker.wait()
    yard.open_gate(gate)
    await start_worker()

    found = await results(yard, session)
    assert found["balance"] == ("completed", "42")
    assert found["charge"][0] == "unknown" and "its worker went away" in found["charge"][1]
    first, second, charge = sorted(yard.journal(session))
    assert first == second and charge == "charge 5"


@pytest.mark.system
async def test_a_frozen_workers_late_result_settles_the_open_question(yard, start_worker):
    worker, gate = await start_worker(), yard.new_gate()
    session = await begin(yard, Call("wire", {"gate": gate}))
    worker.send_signal(signal.SIGSTOP)
    (request,) = await pending(yard.client, session)
    assert request.event.kind == "unknown_outcome"
    yard.open_gate(gate)
    worker.send_signal(signal.SIGCONT)

    assert await results(yard, session) == {"wire": ("completed", "wired")}
    assert yard.journal(session) == ["wire"] and not await yard.client.approvals()
    assert await results(yard, await begin(yard, Call("wire"))) == {"wire": ("completed", "wired")}


@pytest.mark.system
async def test_a_call_that_reaches_a_frozen_worker_is_not_run_when_it_thaws(yard, start_worker):
    worker = await start_worker()
    await results(yard, await begin(yard, Call("wire")))  # By now it waits for its next call.
    worker.send_signal(signal.SIGSTOP)
    session = yard.script(Call("wire"), "Done.")
    await yard.client.start(session, session=session)
    await eventually(lambda: yard.daemon.logged("a worker has gone silent")[-1:] and _no_workers(yard))
    if of_type(await yard.client.log(session), "call_claimed"):
        await yard.client.approve((await pending(yard.client, session))[0].id)
    worker.send_signal(signal.SIGCONT)

    assert await results(yard, session) == {"wire": ("completed", "wired")}
    assert yard.journal(session) == ["wire"]


async def _no_workers(yard):
    return not (await yard.client.pools())[0].workers


@pytest.mark.system
async def test_a_result_is_kept_through_a_daemons_death(yard, start_worker):
    await start_worker()
    session = await begin(yard, Call("charge", {"amount": 5, "gate": (gate := yard.new_gate())}))
    yard.daemon.kill()
    yard.open_gate(gate)
    await asyncio.to_thread(yard.daemon.start)

    assert await results(yard, session) == {"charge": ("completed", "charged 5")}
    assert yard.journal(session) == ["charge 5"]


@pytest.mark.system
async def test_a_tool_that_blocks_the_workers_loop_does_not_stop_its_heartbeats(yard, start_worker):
    await start_worker()
    session = yard.script(Call("hog", {"seconds": 5}), "Done.")
    await yard.client.start(session, session=session)

    assert await results(yard, session) == {"hog": ("completed", "done")}


@pytest.mark.system
async def test_a_worker_on_another_replica_gets_the_calls(yard, start_worker, start_daemon):
    other = start_daemon(yard.config(), database_url=yard.database_url, **yard.daemon_options(lease_ttl_s=3))
    await start_worker(server=other.address)
    await eventually(lambda: _has_tools(yard))
    session = yard.script(*[Call("charge", {"amount": n}) for n in range(5)], "Done.")
    await yard.client.start(session, session=session)

    assert (await logged(yard.client, session, "done")).reason == "stop"
    assert yard.journal(session) == [f"charge {n}" for n in range(5)]
    assert other.stop() == 0


async def _has_tools(yard):
    return any(tool.name == "charge" for agent in await yard.client.agents() for tool in agent.tools)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["nowhere"], "Cannot load nowhere"),
        (["math"], "math has no public function"),
        (["math:pi"], "cannot be a tool"),
    ],
)
@pytest.mark.system
def test_what_cannot_be_served_is_named(yard, arguments, problem):
    done = yard.daemon.cli("worker", *arguments, "--pool", "billing", check=False)
    assert done.returncode == 1 and problem in done.stderr


@pytest.mark.system
async def test_a_silent_worker_is_dropped_even_if_no_agent_uses_its_pool(yard, start_daemon):
    daemon = start_daemon(agent_table(yard.model), server={"lease_ttl_s": 1})
    async with daemon.client() as client:
        request = HeartbeatRequest(pool="idle", executor="w", joining=True)
        await client._connection.call(lambda to: to.executors.Heartbeat, request)
        await eventually(lambda: daemon.logged("a worker has gone silent"))
        assert await client.pools() == []


@pytest.mark.system
async def test_a_busy_worker_whose_connection_stays_silent_joins_again(yard, start_worker):
    with FaultProxy(int(yard.daemon.address.rpartition(":")[2])) as proxy:
        await start_worker("--concurrency", "1", server=f"127.0.0.1:{proxy.port}")
        session = await begin(yard, Call("charge", {"amount": 5, "gate": yard.new_gate()}))
        proxy.partition()
        assert (await results(yard, session))["charge"][0] == "unknown"
        proxy.heal(deliver=False)

        async with asyncio.timeout(30):  # Sooner than gRPC's own pings would find out.
            while await _no_workers(yard):
                await asyncio.sleep(0.1)
