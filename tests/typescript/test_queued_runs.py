import pytest

from tests.support.model_server import Call
from tests.support.shop_fixtures import logged

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_the_client_lists_runs_that_wait_for_a_place(app, own_shop, start_daemon):
    daemon = start_daemon(own_shop.config(), **own_shop.daemon_options(max_sessions=1))
    prompt = own_shop.script(Call("deploy", {"gate": "never"}))
    async with daemon.client() as client:
        await client.start(prompt, session="first")
        await logged(client, "first", "tool_call_start")  # Until it has the place, the second could take it.
        await client.start(prompt, session="second")
    assert await app.run("queued", daemon) == "second queued\n"
