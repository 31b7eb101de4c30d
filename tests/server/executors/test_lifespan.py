"""A worker's lifespan, and calls that run elsewhere under `until="waiting"`."""

import asyncio
import signal

from perdure.client import SyncClient
from tests.support.daemon import eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import of_type

TOOLS = """
import contextlib, pathlib

from perdure.kernel import ToolContext

@contextlib.asynccontextmanager
async def lifespan():
    yield "the ledger"
    pathlib.Path("closed").touch()

def refund(ctx: ToolContext[str]) -> str:
    return f"written in {ctx.deps}"
"""


async def test_a_workers_call_gets_its_lifespans_value_and_counts_as_work(yard, start_worker, tmp_path):
    (tmp_path / "billing_tools.py").write_text(TOOLS)
    worker = await start_worker("--lifespan", "billing_tools:lifespan")
    assert worker.greeting == "Serving refund to the pool billing.\n"
    name = yard.script(Call("refund"), Call("locate"), "Done.")

    def locate() -> str:
        return "here"

    [request] = (await yard.client.send(name, session=name, until="waiting", tools=[locate])).requests
    await yard.client.approve(request.id)
    assert (await yard.client.result(name, until="waiting", tools=[locate])).text == "Done."

    results = of_type(await yard.client.log(name), "tool_result")
    assert [it.content for it in results] == ["written in the ledger", "here"]
    assert not (tmp_path / "closed").exists()
    worker.send_signal(signal.SIGTERM)
    assert (worker.wait(60), (tmp_path / "closed").exists()) == (0, True)


async def test_another_thread_drains_a_blocking_clients_worker(yard):
    def refund() -> str:
        return "paid"

    with SyncClient(yard.daemon.address, yard.daemon.token) as client:
        client._loop.set_debug(True)  # It then raises at any call from the wrong thread.
        worker = client.worker([refund], pool="billing")
        running = asyncio.create_task(asyncio.to_thread(worker.run))
        await eventually(worker.joined.is_set)
        worker.drain()
        assert await running is None
