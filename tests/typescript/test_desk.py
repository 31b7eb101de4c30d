"""Searches, answers to several requests, and the record, from TypeScript."""

import time

import asyncpg
import pytest

from perdure.storage.search.indexing import TAKE_TURN
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_requests_are_found_answered_together_and_found_in_the_record(app, team):
    order = time.time_ns() // 1_000_000
    await team.person("ann", "finance")
    asked = [await team.request(Call("refund", {"amount": n, "order": order})) for n in (900, 5, 6, 7)]
    await app.run("desk", team.shop.daemon, str(order), PERDURE_TOKEN=team.secrets["ann"])
    await finished(team.admin, asked[1][0])
    assert [len(team.shop.journal(session)) for session, _ in asked] == [0, 1, 0, 0]


async def test_a_search_that_may_lack_results_is_refused(app, team):
    holder = await asyncpg.connect(team.shop.database_url)
    try:
        await holder.execute(f"begin; {TAKE_TURN}")
        await team.request()
        await app.run("unindexed", team.shop.daemon)
    finally:
        await holder.close()
