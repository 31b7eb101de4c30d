"""A refused history and a cut-off answer, as a user of the daemon meets them."""

import pytest

from tests.support import model_refusals as refusals
from tests.support.daemon import agent_table, eventually
from tests.support.model_server import Call, Reply


@pytest.mark.system
async def test_a_session_goes_on_after_a_cancelled_approval_and_half_an_answer_fails(
    model_server, start_daemon
):
    write = Call("write_file", {"path": "a.txt", "content": "hi"})
    model_server.script(write, refusals.refusing(refusals.user_after_tool, "ok"))
    daemon = start_daemon(agent_table(model_server, tools=["write_file"]))
    async with daemon.client() as client:
        await client.start("Write.", session="s")
        await eventually(client.approvals)
        await client.cancel("s")
        assert [
            event.reason async for event in client.watch("s", until_idle=True) if event.type == "done"
        ] == ["aborted"]

    first = daemon.cli("run", "One.", "--session", "s")
    assert first.stdout == "ok\n" and "has been repaired" in first.stderr
    daemon.restart()
    model_server.script(refusals.refusing(refusals.user_after_tool, Reply("You may delete", finish="length")))
    second = daemon.cli("run", "Two.", "--session", "s", check=False)

    assert (second.returncode, second.stdout) == (1, "You may delete\n") and "cut off" in second.stderr
    assert len(model_server.requests) == 4  # The repair outlived the restart.
