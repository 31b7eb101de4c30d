"""Backup and restore, by the commands in docs/operations.md."""

import json
import os
import re
import subprocess
from pathlib import Path

import asyncpg
import pytest

from tests.support.daemon import agent_table
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, of_type, pending

pytestmark = pytest.mark.system

GUIDE = Path(__file__).parents[2] / "docs/operations.md"


async def test_a_dump_restored_into_a_new_database_resumes_a_waiting_session(
    start_daemon, own_shop, postgres, database_url, tmp_path
):
    name = own_shop.script(
        Call("write_file", {"path": "note.txt", "content": "order 7"}),
        Call("refund", {"amount": 5}),
        Call("read_file", {"path": "note.txt"}),
        "Refunded.",
    )
    running = own_shop.script(Call("deploy", {"gate": own_shop.new_gate()}))
    restored_url = postgres.create_database()
    [(programs,)] = postgres.query("select setting from pg_config where name = 'BINDIR'")
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "OLD_URL": database_url, "NEW_URL": restored_url}
    [commands] = re.findall(r"```sh\n(pg_dump.*?)```", GUIDE.read_text(), re.S)
    original = start_daemon(own_shop.config(), **own_shop.daemon_options())
    async with original.client() as client:
        await client.start(name, session=name)
        [request] = await pending(client, name)
        await client.start(running, session=running)
        await logged(client, running, "tool_call_start")
        before = await client.log(name)
        subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=env, check=True)
    original.kill()

    onlooker = start_daemon(agent_table(own_shop.model, "nobody"), database_url=restored_url)
    async with onlooker.client() as client:
        assert await client.log(name) == before
        await client.cancel(running)
        assert [event.type for event in (await client.log(running))[-2:]] == [
            "tool_call_start",
            "cancel_requested",
        ]
    findings = onlooker.cli("doctor", "--database", restored_url, "--json", check=False).stdout.splitlines()
    statuses = {finding["check"]: finding["status"] for finding in map(json.loads, findings)}
    assert statuses["schema"] == statuses["logs"] == statuses["projections"] == "ok"
    onlooker.stop()

    restored = start_daemon(own_shop.config(), database_url=restored_url, **own_shop.daemon_options())
    async with restored.client() as client:
        assert await client.approvals() == [request]
        await client.approve(request.id)
        log = await finished(client, name)
        assert (await finished(client, running))[-1].reason == "aborted"

    assert log[: len(before)] == before
    assert log[-1].text == "Refunded."
    assert own_shop.journal(name) == ["refund 5 0"]
    assert "order 7" in of_type(log, "tool_result")[-1].content  # In a new data folder, from the log.
    with pytest.raises(asyncpg.PostgresError, match="append-only"):
        postgres.query("update perdure.events set kind = 'done'", url=restored_url)
