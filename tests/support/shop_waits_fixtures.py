"""One daemon, with its web port, whose tools take steps and wait for times, signals and callbacks."""

import pytest

from tests.support.daemon import Daemon, agent_table, eventually, free_port
from tests.support.model_server import ScriptedModel
from tests.support.shop_fixtures import Shop

_TOOLS = '''
from perdure.kernel import ToolContext, define_tool
from shop_tools import journal


@define_tool(resumable=True)
async def ship(ctx: ToolContext, seconds: float = 0, topic: str = "") -> object:
    """Gives the journal a callback URL and waits for it. Then it may sleep, and wait for a signal."""
    await ctx.step("charge", lambda: "charge-1")
    hook = await ctx.callback("shipped")
    await ctx.step("book", journal, ctx, hook.url)
    parcel = await hook.wait()
    if seconds:
        await ctx.sleep("cool-off", seconds)
    return [parcel, await ctx.wait_for(topic, timeout_s=86_400)] if topic else [parcel]
'''


class Courier(Shop):
    def config(self):
        return agent_table(self.model, tools=["courier_tools:ship", "sleep", "wait_for_signal"])

    def daemon_options(self, **server):
        options = super().daemon_options(**server)
        options["files"]["courier_tools.py"] = _TOOLS
        return options


@pytest.fixture(scope="session")
def _shared_courier(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("courier")
    with ScriptedModel() as model:
        shop, web = Courier(folder, model), f"127.0.0.1:{free_port()}"
        shop.database_url, shop.url = postgres.create_database(migrated=True), f"http://{web}"
        options = shop.daemon_options(poll_interval_s=600)  # So that no timer is found by a poll.
        shop.daemon = Daemon(folder / "daemon", shop.database_url, shop.config(), web=web, **options)
        yield shop
        shop.daemon.kill()


@pytest.fixture
def courier(_shared_courier):
    daemon = _shared_courier.daemon
    if daemon.process is None or daemon.process.poll() is not None:
        daemon.start()
    printed = len(daemon.output)
    yield _shared_courier
    print(news := daemon.output[printed:])
    assert "Traceback" not in news


async def waiting(client, session, kind):
    """Wait until a session waits for something of this kind, and return that wait."""

    async def found():
        return next((wait for wait in (await client.session(session)).waits if wait.kind == kind), None)

    return await eventually(found)
