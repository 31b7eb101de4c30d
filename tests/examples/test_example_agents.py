"""The example agents, as they are written, in a real daemon. Only the model is scripted."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from perdure.tools import BubblewrapSandbox
from tests.support.daemon import eventually
from tests.support.model_server import Call, by_turn
from tests.tools.helpers import shell

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def serve(start_daemon, model_server):
    def serve(example):
        folder = EXAMPLES / example
        paths = (path for pattern in ("*.py", "*.md", ".gitignore") for path in folder.rglob(pattern))
        files = {str(path.relative_to(folder)): path.read_text() for path in paths}
        env = {"OPENAI_BASE_URL": model_server.base_url, "ANTHROPIC_BASE_URL": model_server.base_url}
        return start_daemon((folder / "perdure.toml").read_text(), files=files, env=env)

    return serve


async def finish(client, session):
    return [event async for event in client.watch(session, until_idle=True) if event.type == "tool_result"]


async def test_the_refund_agent_pays_small_sums_asks_about_larger_and_refuses_the_largest(
    serve, model_server
):
    def refund(order, cents):
        return Call("refund", {"order_id": order, "amount_cents": cents, "reason": "broken"})

    look_up = Call("look_up_order", {"order_id": 1002})
    calls = [refund(1001, 1200), refund(1001, 1), refund(1003, 120000), refund(1002, 8900), look_up]
    model_server.always(by_turn(*calls, "Done."))
    daemon = serve("refunds")

    def paid():
        with contextlib.closing(sqlite3.connect(daemon.folder / "shop.db")) as shop:
            return shop.execute("SELECT order_id, amount_cents FROM refunds ORDER BY 1").fetchall()

    daemon.cli("run", "Refund my orders.", "--session", "s", "--detach")
    async with daemon.client() as client:
        [request] = await eventually(client.approvals)
        assert (request.event.rule, paid()) == ("over-20-dollars", [(1001, 1200)])
        daemon.restart()
        daemon.cli("approve", request.id)
        results = await finish(client, "s")

    assert [result.status for result in results] == [
        "completed",
        "failed",
        "denied",
        "completed",
        "completed",
    ]
    assert "finance team" in results[2].content
    assert json.loads(results[4].content)["refunded_cents"] == 8900
    assert paid() == [(1001, 1200), (1002, 8900)]


@pytest.mark.system
async def test_the_coding_agent_fixes_its_copy_of_the_project_once_the_edit_is_approved(serve, model_server):
    await BubblewrapSandbox.check(install=True)
    run_tests = Call("bash", {"command": "python -m unittest"})
    edit = Call("edit_file", {"path": "durations.py", "old": "total = int", "new": "total += int"})
    overreach = Call("bash", {"command": "python -m unittest; rm test_durations.py"})
    model_server.always(
        by_turn(run_tests, Call("read_file", {"path": "durations.py"}), overreach, edit, run_tests, "Fixed.")
    )
    daemon = serve("coding")

    async with daemon.client() as client:
        await client.start("A test fails. Find out why, and fix it.", session="fix")
        [command] = await eventually(client.approvals)
        await client.deny(command.id, "Keep the test.")
        [change] = await eventually(client.approvals)
        await client.approve(change.id)
        failing, _, denied, _, passing = await finish(client, "fix")

    assert (command.tool, change.tool, denied.status) == ("bash", "edit_file", "denied")
    assert "FAILED (failures=1)" in failing.content
    assert "Ran 2 tests" in passing.content and "OK" in passing.content
    assert "total = int" in (daemon.folder / "project" / "durations.py").read_text()
    assert "before you say that you are done" in model_server.requests[0].system
    shell(daemon.folder, "patch -p1 -d project", daemon.cli("patch", "fix").stdout.encode())
    assert "total += int" in (daemon.folder / "project" / "durations.py").read_text()
    assert "coder.reviewer" in daemon.cli("agents").stdout and "warning" not in daemon.output
