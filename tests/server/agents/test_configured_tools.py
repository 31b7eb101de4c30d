"""A sandboxed shell, MCP servers and skills from nothing but a perdure.toml, with a kill in the middle."""

import json
import sys

import pytest

from perdure.kernel import RefusedError
from perdure.providers.conversation import wire_name
from perdure.tools import BubblewrapSandbox
from tests.machine.processes import is_running
from tests.server.sessions.scenarios import play
from tests.support.daemon import agent_table, eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, of_type, pending
from tests.tools.helpers import Sleepers, files_in
from tests.tools.mcp.test_tools import SCRIPT

FILES = {
    "project/kept.txt": "from the template",
    "skills/tea/SKILL.md": "---\nname: tea\ndescription: How to brew tea.\n---\nWarm the pot first.",
}


@pytest.mark.system
async def test_tools_hold_across_a_kill(own_shop, start_daemon):
    await BubblewrapSandbox.check(install=True)
    model, shell = own_shop.model, ["bash", "bash_output", "bash_stop"]
    server = f"command = {json.dumps(sys.executable)}\nargs = [{json.dumps(SCRIPT)}]"
    rules = {"ask": ["t.a.b"], "deny": ["t.fail"], "ask_if_unknown": ["u.die"]}
    tables = [
        agent_table(model, tools=shell, allow=["bash"], workspace_template="project", skills=["skills"]),
        agent_table(model, "connected", **rules),
        *(f"[agents.connected.mcpServers.{name}]\n{server}" for name in "tu"),
    ]
    own_shop.daemon = start_daemon("\n".join(tables), files=FILES)

    scenarios = [
        no_process_outlives_a_cancel,
        no_process_outlives_a_delete,
        no_process_outlives_the_daemon,
        the_sandbox_hides_the_daemons_files_and_token,
        a_rewind_and_a_fork_restore_what_the_shell_changed,
        a_skill_is_named_in_the_prompt_and_loaded_on_demand,
        mcp_tools_are_listed_and_judged_by_their_real_names,
        a_person_settles_the_call_of_a_dead_mcp_server,
    ]
    await play(own_shop, scenarios)


def bash(command, **more):
    return Call("bash", {"command": command, **more})


def workspace(shop, session):
    return shop.daemon.data_dir / "workspaces" / "default" / session


async def start_sleepers(shop, client):
    """Start three processes in the background and three in the foreground."""
    sleepers = Sleepers()
    name = shop.script(bash(sleepers.command, background=True), bash(sleepers.command), "Noted.")
    await client.start(name, session=name)
    await eventually(lambda: sleepers.count == 6)
    return name, sleepers


async def no_process_outlives_a_cancel(shop, client):
    name, sleepers = await start_sleepers(shop, client)
    await client.cancel(name)
    await eventually(lambda: sleepers.count == 0)
    yield
    assert (await finished(client, name))[-1].reason == "aborted"
    assert [task.status for task in await client.tasks(name)] == ["cancelled"]


async def no_process_outlives_a_delete(shop, client):
    name, sleepers = await start_sleepers(shop, client)
    await client.delete(name)
    await eventually(lambda: sleepers.count == 0)
    yield
    assert not list(workspace(shop, name).parent.glob(f".{name}.*")) and not workspace(shop, name).exists()


async def no_process_outlives_the_daemon(shop, client):
    name, sleepers = await start_sleepers(shop, client)
    yield
    await eventually(lambda: sleepers.count == 0)
    assert "may or may not" in (await logged(client, name, "background_completed")).content
    assert (await logged(client, name, "tool_result", 2)).status == "unknown"
    await finished(client, name)
    assert sleepers.count == 0


async def the_sandbox_hides_the_daemons_files_and_token(shop, client):
    config = shop.daemon.folder / "perdure.toml"
    name = shop.script(bash(f"cat kept.txt {config}; env; echo spoilt > {config}"), "Done.")
    await client.send(name, session=name)
    yield
    [result] = of_type(await client.log(name), "tool_result")
    assert "from the template" in result.content
    assert "[server]" not in result.content and shop.daemon.token not in result.content
    assert "[server]" in config.read_text()


async def a_rewind_and_a_fork_restore_what_the_shell_changed(shop, client):
    first, second = "echo one > a; truncate -s 100M huge", "echo two > a; touch b; rm kept.txt huge"
    name = shop.script(bash(first), "Done.", bash(second), "Done.")
    await client.send(name, session=name)
    then = len(await client.log(name))
    await client.send("again", session=name)
    now = len(await client.log(name))
    yield
    assert list((await client.rewind(name, then, restore_files=True)).unrecorded_files) == ["huge"]
    fork = await client.fork(name, now, restore_files=True)
    assert files_in(workspace(shop, name)) == {"a": b"one\n", "kept.txt": b"from the template"}
    assert files_in(workspace(shop, fork.session)) == {"a": b"two\n", "b": b""}


async def a_skill_is_named_in_the_prompt_and_loaded_on_demand(shop, client):
    name = shop.script(Call("load_skill", {"name": "tea"}), "Brewed.")
    yield
    await client.send(name, session=name)
    before, after = shop.requests(name)
    assert "How to brew tea." in before.system and b"Warm the pot" not in before.raw
    assert "Warm the pot first." in after.tool_results[0].content


async def mcp_tools_are_listed_and_judged_by_their_real_names(shop, client):
    async def listed():
        return {"t.a.b", "u.add"} <= {tool.name for tool in (await client.agents())[1].tools}

    await eventually(listed)
    names = ["t.pid", "t.a.b", "t.a_b", f"t.{'x' * 70}", "t.fail"]
    name = shop.script(*(Call(wire_name(name)) for name in names), "Done.")
    await client.start(name, session=name, agent="connected")
    [request] = await pending(client, name)
    pid = (await logged(client, name, "tool_result")).content
    yield
    await eventually(lambda: not is_running(pid))
    await client.approve(request.id)
    _, *called, denied = of_type(await finished(client, name), "tool_result")
    assert [f"t.{result.content}" for result in called] == names[1:4]
    assert (request.tool, denied.status) == ("t.a.b", "denied")
    assert len({tuple(request.tool_names) for request in shop.requests(name)}) == 1


async def a_person_settles_the_call_of_a_dead_mcp_server(shop, client):
    def add(server):
        return Call(wire_name(f"{server}.add"), {"a": 1, "b": 2})

    name = shop.script([Call(wire_name("u.die")), add("t")], add("u"), "Done.")
    await client.start(name, session=name, agent="connected")
    [request] = await pending(client, name)
    await logged(client, name, "tool_result")
    yield
    with pytest.raises(RefusedError, match="cannot be edited"):
        await client.approve(request.id, input={"gently": True})
    await client.answer(request.id, "It did nothing.")
    await finished(client, name)
    died, *sums = shop.requests(name)[-1].tool_results
    assert request.kind == "unknown_outcome" and "It did nothing." in died.content
    assert [result.content for result in sums] == ["3", "3"]
