"""A database that answers, but too slowly for a session to be read."""

import asyncio
import contextlib
import json

import pytest

from perdure.kernel import Custom, Message, MessageEvent, RunStart, SessionCreated
from perdure.server.agents import Agents
from perdure.server.config import load_config
from perdure.server.sessions import driver
from perdure.server.sessions.changes import Changes
from perdure.server.sessions.claims import Claimer
from perdure.server.sessions.runtime import Runtime
from perdure.storage import Database
from perdure.storage.queries.listings import get_session
from perdure.storage.replicas.notifier import Notifier
from perdure.storage.replicas.replica import Replica
from tests.support.daemon import agent_table, eventually

SLOW = """
alter table perdure.bodies rename to quick;
create function slow() returns setof perdure.quick language plpgsql as $$ begin perform pg_sleep(60); end $$;
create view perdure.bodies as select * from slow()
"""
QUICK = "drop view perdure.bodies; alter table perdure.quick rename to bodies"


@pytest.mark.system
async def test_a_session_that_was_too_slow_to_read_goes_on_with_no_command(
    database_url, storage_sql, model_server, tmp_path, monkeypatch
):
    async def when(status):
        return (found := await get_session(database, "default", "s")).status == status and found

    monkeypatch.setattr(driver, "_READ_AGAIN_S", 1.0)
    model_server.always("Hello.")
    (tmp_path / "perdure.toml").write_text(agent_table(model_server))
    config, large = load_config(tmp_path / "perdure.toml"), Custom("large", json.dumps("x" * 300_000))
    async with (
        await Database.connect(f"{database_url}&statement_timeout=300", patience_s=None) as database,
        contextlib.aclosing(await Agents.load(config, tmp_path)) as agents,
        Replica(database) as replica,
    ):
        events = [SessionCreated("default"), large, RunStart(1), MessageEvent(Message.user("Hi."), "user")]
        await replica.lease("default", "s").append("s", events, 0)
        await storage_sql.execute(SLOW)
        runtime = Runtime(replica, agents, Changes(database, Notifier(database)), config)
        claiming = asyncio.create_task(Claimer(runtime).keep_claiming())
        try:
            assert "cannot finish a statement" in (await eventually(lambda: when("stuck"))).problem
            await storage_sql.execute(QUICK)
            assert (await eventually(lambda: when("idle"))).stop_reason == "stop"
        finally:
            claiming.cancel()
            await runtime.stop()
