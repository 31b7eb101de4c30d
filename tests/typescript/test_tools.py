import asyncio

import pytest

from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import logged, of_type

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


def paint(colour):
    return Call("paint", {"colour": colour})


async def results(yard, name):
    return [(it.status, it.content) for it in of_type(await yard.client.log(name), "tool_result")]


async def test_client_tools_return_fail_and_are_cut_to_size(app, yard):
    name = yard.script(paint("red"), paint("none"), paint(7), paint("much"), "Done.")
    printed = await app.run("tools", yard.daemon, name, PERDURE_TOKEN=yard.admin_token)
    assert printed == "painting red\npainting none\npainting much\nDone.\n"
    red, none, invalid, _ = await results(yard, name)
    assert (red, none) == (("completed", '{"colour":"red"}'), ("failed", "Error: No such colour."))
    assert "Invalid arguments" in invalid[1]
    assert of_type(await yard.client.log(name), "offer_closed")[-1].content.endswith("more bytes were cut]")


async def test_a_cancel_reaches_the_tool(app, yard):
    name = yard.script(paint("red"), "Done.")
    printed = await app.run("tools", yard.daemon, name, "cancel", PERDURE_TOKEN=yard.admin_token)
    assert printed == "painting red\naborted\n"


async def test_result_runs_the_very_call_that_send_left_at_its_approval(app, yard):
    name = yard.script(Call("refund", {"order": 9007199254740993, "amount": 1.5}), "Done.")
    printed = await app.run("tools", yard.daemon, name, "approve", PERDURE_TOKEN=yard.admin_token)
    assert printed == "Done.\n"
    assert await results(yard, name) == [("completed", '{"order":9007199254740993,"amount":1.5}')]


async def test_one_of_two_watchers_takes_over_from_a_killed_process_and_outlasts_the_daemon(app, yard):
    name = yard.script(paint("red"), Reply(hold := Hold(), paint("blue")), "Done.")
    token = {"PERDURE_TOKEN": yard.admin_token}
    first = await app.start("tools", yard.daemon, name, "hang", **token)
    assert await first.stdout.readline() == b"painting red\n"
    watchers = [await app.start("tools", yard.daemon, name, "watch", **token) for _ in range(2)]
    assert [await each.stdout.readline() for each in watchers] == [b"connected\n"] * 2
    first.kill()
    await logged(yard.client, name, "model_call_start", 2)
    await asyncio.to_thread(yard.daemon.restart)
    hold.release()

    printed = b"".join([(await each.communicate())[0] for each in watchers])
    assert sorted(printed.splitlines()) == [b"painting blue", b"painting red"]
    assert [each.returncode for each in watchers] == [0, 0]
    assert [status for status, _ in await results(yard, name)] == ["completed"] * 2
