"""Errors that have no caller to go to."""

import pytest

from perdure.kernel.events import UnknownEvent
from perdure.storage import Database, PostgresCheckpointer
from tests.server.access.test_newer_events import NEWER_KIND
from tests.server.sessions.helpers import hazardous, until_metric
from tests.support.daemon import eventually
from tests.support.model_server import Call, Hold, Reply
from tests.support.shop_fixtures import of_type

pytestmark = pytest.mark.system


async def test_background_work_that_keeps_failing_is_counted_and_logged_once(
    own_shop, start_daemon, postgres, database_url
):
    daemon = start_daemon(**hazardous(own_shop))
    postgres.query("alter table perdure.sessions rename lone_deaths to mislaid", url=database_url)
    await until_metric(daemon, "perdure_failures_total", lambda count: count >= 3)
    [line] = daemon.logged("claiming sessions failed")
    assert "lone_deaths" in line["problem"]


async def test_a_subagent_whose_parent_refuses_its_report_still_owes_it(own_shop, start_daemon, database_url):
    daemon, hold = start_daemon(own_shop.config(), **own_shop.daemon_options()), Hold()
    prompt = own_shop.script(Reply(hold, "Found it."))
    name = own_shop.script(Call("subagent", {"agent": "helper", "prompt": prompt}))
    async with daemon.client() as client, await Database.connect(database_url) as database:
        await client.start(name, session=name)
        await hold.reached()
        await PostgresCheckpointer(database).append(name, [UnknownEvent(body=NEWER_KIND)])
        hold.release()
        [child] = await client.sessions(parent=name)

        async def problem():
            return (await client.session(child.id)).problem

        assert "newer perdure" in await eventually(problem)
        assert not of_type(await client.log(child.id), "parent_notified")
