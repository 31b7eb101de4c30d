"""This version reads, folds and carries on whatever each released one stored."""

import asyncio
import json
import shutil
import typing

import asyncpg
import pytest

from perdure.kernel import Approval
from perdure.kernel.events import StoredEvent
from perdure.storage import Database, PostgresCheckpointer, SqliteCheckpointer, check_projections
from perdure.storage.queries.decisions import DecisionFilter, list_decisions
from perdure.storage.queries.listings import list_sessions
from perdure.storage.queries.usage import usage_report
from perdure.storage.search.indexing import index_all
from perdure.storage.usage.metering import meter_all
from perdure.v1.decisions_pb2 import Decision
from tests.support.shop_fixtures import finished, of_type, pending
from tests.upgrades.office import new_agent
from tests.upgrades.release import SAMPLES, STORED, Release, meaning_of, office_daemon, pg_dump

RELEASES = [Release(folder.name) for folder in sorted(STORED.iterdir())]
for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.version)


@pytest.fixture
async def restored_url(release, empty_url):
    connection = await asyncpg.connect(empty_url)
    await connection.execute(release.sql)
    await connection.close()
    return empty_url


def without_new_fields(found, stored):
    if isinstance(found, dict) and isinstance(stored, dict):
        return {key: without_new_fields(found[key], stored[key]) for key in stored if key in found}
    if isinstance(found, list) and isinstance(stored, list) and len(found) == len(stored):
        return [without_new_fields(*pair) for pair in zip(found, stored, strict=True)]
    return found


async def assert_means_the_same(log, expected):
    assert sorted(await log.list()) == sorted(expected)
    for session, stored in expected.items():
        assert without_new_fields(meaning_of(session, await log.read(session)), stored) == stored


def test_every_type_of_event_is_stored():
    def types_in(logs):
        return {event["type"] for log in logs for event in log["events"]}

    every = {each.type for each in typing.get_args(StoredEvent)}
    folded = types_in(log for release in RELEASES for log in release.expected["postgres"].values())
    sampled = types_in(release.expected["sqlite"][SAMPLES] for release in RELEASES)
    remedy = "Log one in freeze.py and sample_events.py, raise the version, and run freeze.py."
    assert (every - folded, every - sampled) == ({"unknown"}, set()), remedy


@for_each_release
async def test_a_stored_database_reads_and_folds_as_it_did(release, restored_url):
    async with await PostgresCheckpointer.connect(restored_url) as log:
        await assert_means_the_same(log, release.expected["postgres"])
        assert await check_projections(log.database) == []


@for_each_release
async def test_a_stored_database_gets_its_record_its_words_and_its_forks(release, restored_url):
    logs = release.expected["postgres"]
    closed = {
        event["id"]: event["decision"]
        for log in logs.values()
        for event in log["events"]
        if event["type"] in ("approval_resolved", "input_resolved")
    }
    async with await Database.connect(restored_url) as database:
        await index_all(database)
        page = await list_decisions(database, "default", DecisionFilter())
        entries = list(map(Decision.FromString, page.items))
        assert sorted((entry.id, entry.decision) for entry in entries) == sorted(closed.items()) != []
        assert all(entry.outcome not in ("pending", "running") for entry in entries)
        for session, log in logs.items():
            said = [it for it in await PostgresCheckpointer(database).read(session) if it.type == "message"]
            words = " ".join(event.message.text[:100].partition(" ")[0] for event in reversed(said))
            found = {it.id: it for it in (await list_sessions(database, "default", search=words)).items}
            sources = [event["source"] for event in log["events"] if event["type"] == "forked"]
            assert found[session].forked_from == "".join(sources[-1:])
        assert await check_projections(database) == []


@for_each_release
async def test_a_stored_database_gets_its_usage(release, restored_url):
    logs = release.expected["postgres"].values()
    reports = [
        event["usage"]["input_tokens"]
        for log in logs
        if not any(event["type"] == "forked" for event in log["events"])
        for event in log["events"]
        if event["type"] == "subagent_completed"
    ]
    async with await Database.connect(restored_url) as database:
        await meter_all(database)
        total = (await usage_report(database, "default")).total
        assert total.input_tokens == sum(log["input_tokens"] for log in logs) - sum(reports) > 0
        assert await check_projections(database) == []


@for_each_release
async def test_an_upgraded_database_has_the_schema_of_a_new_one(restored_url, postgres):
    urls = restored_url, postgres.create_database()
    for url in urls:
        await (await Database.connect(url)).close()
    upgraded, new = (pg_dump(postgres, url, "--schema-only") for url in urls)
    assert upgraded == new, "A released revision was edited. Put the change in a new one."


async def carry_on_the_waits(daemon, client, release):
    async with daemon.client(release.expected["manager"]) as manager:
        await manager.approve((await pending(manager, "payout"))[0].id)
    assert (await finished(client, "payout"))[-1].text == "Result: paid out"
    await client.signal("order", "rated", 5)
    log = await finished(client, "order")
    [charge] = of_type(log, "step_ended")
    assert log[-1].text == f"Result: {json.loads(charge.result)} has 5 stars"
    assert (await client.schedule("leap-day")).timezone == "Europe/Oslo"


@for_each_release
async def test_a_daemon_carries_on_the_sessions_of_a_stored_database(release, restored_url, tmp_path):
    daemon = office_daemon(tmp_path, restored_url)
    try:
        await asyncio.to_thread(daemon.start)
        async with daemon.client() as client, daemon.client(release.expected["token"]) as approver:
            for session in ("refund", "delegate"):
                await approver.approve((await pending(approver, session))[0].id)
                assert (await finished(client, session))[-1].text.endswith("refunded 9007199254740993")
            await approver.answer((await pending(approver, "book"))[0].id, "20:00")
            assert (await finished(client, "book"))[-1].text == "Result: booked for 20:00"
            assert of_type(await finished(client, "wire"), "tool_result")[0].status == "unknown"
            for session in ("tour", "fork", "new"):
                assert (await client.send("note", session=session)).text == "Result: noted"
            if "manager" in release.expected:  # Release 0.1.0 had no votes, steps or schedules.
                await carry_on_the_waits(daemon, client, release)
    finally:
        daemon.kill()
    assert "Traceback" not in daemon.output


@for_each_release
async def test_a_library_reads_and_carries_on_a_stored_sqlite_file(release, tmp_path):
    async def approve(request):
        return Approval(True)

    async with SqliteCheckpointer(shutil.copy(release.sqlite, tmp_path)) as log:
        await assert_means_the_same(log, release.expected["sqlite"])
        agent = new_agent(checkpointer=log, session_id="refund", approval_handler=approve)
        assert (await agent.resume()).text == "Result: refunded 9007199254740993"
