"""A task that ends after the turn of the subagent that started it."""

from tests.server.api.test_tasks_and_subagents import delegate, notices
from tests.support.daemon import eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, of_type


async def test_a_foreground_subagent_is_woken_once_by_its_task_and_its_parent_hears_of_it(shop, client):
    gate = shop.new_gate()
    child = shop.script(Call("build", {"gate": gate}), "Building.", "The build ended.")
    name = shop.script(delegate(child), "The helper reported.")
    await client.start(name, session=name)
    [session] = await eventually(lambda: client.sessions(parent=name))
    assert (await logged(client, session.id, "done")).text == "Building."
    shop.open_gate(gate)

    assert (await logged(client, session.id, "done", 2)).text == "The build ended."
    [result] = of_type(await finished(client, name), "tool_result")
    assert result.content == "The build ended."
    assert [len(notices(request)) for request in shop.requests(child)] == [0, 0, 1]
