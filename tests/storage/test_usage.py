"""The tables of usage, from logs that are written by hand."""

import asyncio
import math
from datetime import UTC, date, datetime

import pytest

from perdure.kernel import Usage, User, events as e
from perdure.kernel.internal import fork_session
from perdure.storage import PostgresCheckpointer, check_projections, rebuild_projections
from perdure.storage.queries.listings import get_session
from perdure.storage.queries.usage import list_ratings, usage_report
from perdure.storage.usage.forgetting import forget_user
from perdure.storage.usage.metering import meter_all
from perdure.storage.usage.spending import read_spending

ANN = User("ann-4711", "https://id.example.com")
PRICED = Usage(100, 10, cost_usd=0.25)
TABLES = ("usage", "daily_usage", "budget_raises", "ratings", "metered_sessions")


def begun(user=ANN, agent="support", labels=("plan=gold-4711",)):
    return [e.SessionCreated(agent, user=user, labels=labels), e.Configured("big", "native", "", (), "d")]


def call(usage=PRICED, finish="stop", **fields):
    return [e.ModelCallStart(), e.ModelCallEnd(usage, finish, **fields)]


async def rows(database, by, **filters):
    await meter_all(database)
    report = await usage_report(database, "default", by, **filters)
    return {
        it.key: (
            it.calls,
            it.input_tokens + it.output_tokens,
            it.cost_usd,
            it.unpriced_calls,
            it.unmetered_calls,
        )
        for it in report.rows
    }


async def tokens_spent(database, user):
    spending = await read_spending(database, "default", user, datetime.now(UTC).date())
    return sum(it["input_tokens"] + it["output_tokens"] for it in spending.days.values())


async def test_each_call_counts_once_and_what_is_not_known_is_not_zero(storage_database):
    log = PostgresCheckpointer(storage_database)
    head = await log.append(
        "s",
        [
            *begun(),
            *call(Usage(), "", error="overloaded"),
            e.ModelCallStart(),
            e.Reconfigured("billing"),  # The call under way is still the first agent's.
            e.ModelCallEnd(PRICED, "stop"),
            *call(Usage(7, 3), model="local"),
            *call(Usage(), "interrupted", model="cut"),
            e.ModelCallStart(),  # Lost in a crash.
            *call(),
            e.Compaction(usage=PRICED, model="small"),
            e.Compaction(),
            e.SubagentCompleted("c", "child", "stop", usage=PRICED),
        ],
    )
    await log.append("child", [*begun(agent="helper"), *call()])
    await fork_session(log, "s", head, "fork")
    await log.append("fork", call())
    await log.append("nobodys", [*begun(None, labels=()), *call()])
    await PostgresCheckpointer(storage_database, "other").append("s", [*begun(), *call()])
    assert await tokens_spent(storage_database, ANN) == 560  # Before anything is metered.
    await asyncio.gather(*(meter_all(storage_database) for _ in range(3)))
    assert [await tokens_spent(storage_database, it) for it in (ANN, User(ANN.id), None)] == [560, 0, 670]

    assert await rows(storage_database, "model") == {
        "big": (6, 550, 1.25, 0, 1),
        "small": (1, 110, 0.25, 0, 0),
        "local": (1, 10, None, 1, 0),
        "cut": (1, 0, None, 0, 1),
    }
    assert {key: it[0] for key, it in (await rows(storage_database, "agent")).items()} == {
        "billing": 6,
        "support": 2,
        "helper": 1,
    }
    theirs, others = (8, 560, 1.25, 1, 2), (1, 110, 0.25, 0, 0)
    assert await rows(storage_database, "user") == {ANN.id: theirs, "": others}
    assert await rows(storage_database, "label:plan") == {"gold-4711": theirs, "": others}
    cut = await usage_report(storage_database, "default", "model", limit=1)
    assert (len(cut.rows), cut.rows_left_out, cut.total.calls) == (1, 3, 9)
    assert await check_projections(storage_database) == []


async def test_days_are_utc_and_a_long_log_is_read_in_parts(storage_database, storage_sql):
    midnight = datetime(2026, 2, 1, tzinfo=UTC).timestamp()
    calls = [*call(time=midnight - 0.5) * 400, *call(time=midnight) * 300]
    await PostgresCheckpointer(storage_database).append("s", [*begun(), e.Custom("odd"), *calls])

    days = await rows(storage_database, "day")
    assert [(day, it[0]) for day, it in days.items()] == [("2026-01-31", 400), ("2026-02-01", 300)]
    assert [*await rows(storage_database, "day", since=date(2026, 2, 1))] == ["2026-02-01"]
    assert [*await rows(storage_database, "day", until=date(2026, 1, 31))] == ["2026-01-31"]
    assert await storage_sql.fetchval("select metered_at = active_at from perdure.sessions")


async def test_deleting_refunds_nothing_and_forgetting_leaves_only_the_totals(storage_database, storage_sql):
    log = PostgresCheckpointer(storage_database)
    raised = e.BudgetRaised(e.SharedBudget("daily", "user", "2026-01"), 5)
    await log.append("s-4711", [*begun(), *call(), raised, e.Feedback(3, 1, by=ANN.name)])
    await log.append("bo", [*begun(User("bo"), labels=()), *call()])
    await meter_all(storage_database)
    await log.append("s-4711", [*call(), e.ModelCallStart()])
    await log.delete("s-4711")
    assert (await rows(storage_database, "user"))[ANN.id] == (3, 220, 0.5, 0, 1)
    assert await tokens_spent(storage_database, ANN) == 220
    totals = await rows(storage_database, "day")

    async with storage_sql.transaction():
        await forget_user(storage_sql, "default", ANN.id, ["", ANN.issuer])

    assert await rebuild_projections(storage_database) == []
    for table in TABLES:
        assert not await storage_sql.fetch(f"select from perdure.{table} t where t::text like '%-4711%'"), (
            table
        )
    assert await rows(storage_database, "day") == totals
    assert await rows(storage_database, "user") == {"": (3, 220, 0.5, 0, 1), "bo": (1, 110, 0.25, 0, 0)}
    assert [await tokens_spent(storage_database, it) for it in (ANN, None)] == [0, 330]
    assert (await list_ratings(storage_database, "default")).items == []


async def test_a_rebuild_repairs_each_table(storage_database, storage_sql):
    scores = [
        e.Feedback(3, 1, by=ANN.name),
        e.Feedback(3, 2, by="bo"),
        e.Feedback(3, 5, by=ANN.name_via("app")),
    ]
    await PostgresCheckpointer(storage_database).append("s", [*begun(), *call(), *scores])
    before = await rows(storage_database, "user")
    for table in ("usage", "daily_usage", "ratings", "metered_sessions"):
        await storage_sql.execute(f"delete from perdure.{table}")
        assert await check_projections(storage_database), table
        await rebuild_projections(storage_database)
        assert await check_projections(storage_database) == [], table
        assert await rows(storage_database, "user") == before
        assert await tokens_spent(storage_database, None) == 110

    first = await list_ratings(storage_database, "default", page_size=1)
    rest = await list_ratings(storage_database, "default", page_token=first.next_page_token)
    assert [it.score for it in (*first.items, *rest.items)] == [5, 2]


@pytest.mark.parametrize(
    ("usage", "tokens", "cost_usd"),
    [
        (Usage(1, 1, cost_usd=math.nan), 112, 0.25),
        (Usage(-100, -10, cost_usd=-0.25), 110, 0.25),
        (Usage(2**63 - 1, 0, cost_usd=math.inf), 110 + 10**13, 10_000.25),
    ],
)
async def test_nonsense_from_a_provider_neither_stops_a_session_nor_refunds_it(
    storage_database, usage, tokens, cost_usd
):
    log = PostgresCheckpointer(storage_database)
    await log.append("s", [*begun(), *call()])
    await log.append("s", call(usage))

    listed = (await get_session(storage_database, "default", "s")).usage
    assert (listed.total_tokens, listed.cost_usd) == (tokens, cost_usd)
    assert (await rows(storage_database, "model"))["big"][:3] == (2, tokens, cost_usd)
    assert await check_projections(storage_database) == []
