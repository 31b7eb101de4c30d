"""Budgets that sessions share, on two replicas."""

import json
import signal

import asyncpg
import pytest

from perdure.kernel import RefusedError
from tests.support.daemon import eventually
from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import finished, logged, of_type, pending
from tests.support.usage_fixtures import BUDGETS

pytestmark = pytest.mark.system


def costing(tokens, step="Done."):
    return Reply(step, input_tokens=tokens - 1, output_tokens=1)


async def parked(shop, client, staff, **options):
    session = shop.script(costing(10))
    await client.start(session, session=session, **options)
    [request] = await pending(staff, session)
    assert request.kind == "budget" and not shop.requests(session)
    return session, request


async def test_a_user_parks_at_the_cap_on_any_replica_until_someone_else_raises_it(budgeted, tenant):
    staff, ann = await tenant.client(), await tenant.client("app", "run", user="ann")
    await ann.send(budgeted.script(costing(1000)))
    elsewhere = await tenant.client("app", daemon=budgeted.other, user="ann")
    first, request = await parked(budgeted, elsewhere, staff)
    second, _ = await parked(budgeted, ann, staff)
    assert request.input == {"max_tokens": 2000} and request.event.budget.name == "daily"
    assert (await (await tenant.client("app", user="bo")).send(budgeted.script(costing(10)))).text == "Done."
    sql = await asyncpg.connect(budgeted.database_url)
    await eventually(lambda: sql.fetchval("select owner is null from perdure.sessions where id = $1", first))
    await sql.close()

    for client in (ann, await tenant.client(user="ann")):
        with pytest.raises(RefusedError, match="role"):
            await client.approve(request.id)
    for edit in ({"max_tokens": 1000}, {"max_cost_usd": 5}):
        with pytest.raises(RefusedError, match="max_tokens"):
            await staff.approve(request.id, input=edit)
    await staff.approve(request.id, input={"max_tokens": 1500})

    for session in (first, second):
        assert (await finished(staff, session))[-1].text == "Done."
    await staff.delete(first)  # Neither its usage nor the raise goes with it.
    await ann.send(budgeted.script(costing(480)))
    last, request = await parked(budgeted, ann, staff)
    assert "'ann' has used 1,500 of 1,500 tokens" in request.event.prompt
    assert not (await staff.inputs(last, request.event.seq)).later
    await staff.deny(request.id)
    assert (await finished(staff, last))[-1].reason == "aborted"


async def test_a_subagent_counts_at_once_and_the_run_goes_on_when_the_window_turns(budgeted, tenant):
    staff, ann = await tenant.client(), await tenant.client("app", "run", user="ann")
    child = budgeted.script(costing(600))
    session = budgeted.script(
        costing(400, Call("subagent", {"agent": "helper", "prompt": child})), costing(10)
    )
    await ann.start(session, session=session)
    [request] = await pending(staff, session)
    assert (request.session, request.event.budget.tokens) == (session, 1000)
    assert {it.key: it.total_tokens for it in (await staff.usage("agent")).rows} == {
        "default": 400,
        "helper": 600,
    }

    await staff.compact(session)
    assert "Nothing was compacted" in (await logged(staff, session, "diagnostic")).message
    sql = await asyncpg.connect(budgeted.database_url)
    await sql.execute("update perdure.daily_usage set day = day - 1 where tenant = $1", tenant.name)
    await sql.close()
    await staff.move_clock(session)

    log = await finished(staff, session)
    assert of_type(log, "input_resolved")[0].decision == "expired" and log[-1].text == "Done."


async def test_an_unknown_price_stops_a_budget_of_cost_until_tokens_are_capped(budgeted, tenant):
    staff, boss = await tenant.client(), await tenant.client("boss", "approve")
    await staff.send(budgeted.script(costing(10)), agent="unpriced")
    session, request = await parked(budgeted, staff, staff)
    assert "no known price" in request.event.prompt and [*request.input] == ["max_tokens"]

    with pytest.raises(RefusedError, match="someone else must raise"):
        await staff.approve(request.id)
    await boss.approve(request.id)

    assert (await finished(staff, session))[-1].text == "Done."
    rows = {it.key: it for it in (await staff.usage("agent")).rows}
    assert (rows["unpriced"].cost_text, rows["unpriced"].unpriced_calls) == ("unknown", 1)
    assert rows["default"].cost_usd > 0


async def test_a_reload_that_removes_a_budget_lets_parked_runs_go_on(budgeted, tenant):
    async def reload(budgets):
        for daemon in budgeted.daemons:
            before = len(daemon.logged("reloaded"))
            daemon.configure(budgeted.agents + budgets)
            daemon.signal(signal.SIGHUP)
            await eventually(lambda: len(daemon.logged("reloaded")) > before)  # noqa: B023

    staff = await tenant.client()
    await staff.send(budgeted.script(costing(1_000_000)))
    session, request = await parked(budgeted, staff, staff)
    assert (request.event.budget.per, [*request.input]) == ("tenant", ["max_cost_usd"])
    try:
        await reload("")
        assert (await finished(staff, session))[-1].text == "Done."
    finally:
        await reload(BUDGETS)


async def test_a_budget_adds_no_commit_to_a_step(budgeted, tenant):
    staff = await tenant.client(user="ann")
    session = budgeted.script(*[costing(10, Call("lookup"))] * 20, costing(10))
    await staff.send(session, session=session)

    # A commit that a timer makes, when the machine is slow, ends with `turn_end` too. A check's would always.
    sql = await asyncpg.connect(budgeted.database_url)
    ends = await sql.fetch(
        """select (array_agg(kind order by seq desc))[1] from perdure.events
        where session_key = (select key from perdure.sessions where id = $1) group by xmin::text""",
        session,
    )
    await sql.close()
    assert sum(kind == "turn_end" for [kind] in ends) < 20


async def test_a_customers_feedback_is_their_own_and_wakes_nothing(budgeted, tenant):
    staff, ann, bo = (
        await tenant.client(),
        await tenant.client("ann", "chat"),
        await tenant.client("bo", "chat"),
    )
    prompt = budgeted.script(costing(10), costing(10, "Again."))
    session = (await ann.start(prompt)).session
    log = await finished(staff, session)
    reply = of_type(log, "message")[-1]

    await ann.feedback(session, 1, comment="Wrong order.")
    await ann.feedback(session, 2, at_seq=log[-1].seq, comment="Less wrong.")
    await staff.feedback(session, 5, at_seq=reply.seq, comment="A difficult customer.")
    for client, options, code in (
        (bo, {"score": 1}, "not_found"),
        (ann, {"score": 1, "at_seq": 3}, "invalid"),
        (ann, {"score": float("nan")}, "invalid"),
        (ann, {"score": 1, "comment": "x" * 4001}, "limit"),
    ):
        with pytest.raises(RefusedError) as refusal:
            await client.feedback(session, **options)
        assert refusal.value.code == code
    for read in (ann.usage, lambda: ann.ratings(session=session), (await tenant.client(user="ann")).usage):
        with pytest.raises(RefusedError) as refusal:
            await read()
        assert refusal.value.code == "forbidden"

    assert [it.type for it in (await staff.log(session))[len(log) :]] == ["feedback"] * 3
    assert [it.score for it in of_type(await ann.log(session), "feedback")] == [1, 2]
    assert [(it.target_seq, it.score) for it in await staff.ratings()] == [(reply.seq, 5), (reply.seq, 2)]
    await ann.send("More.", session=session)
    assert b"rong" not in budgeted.requests(prompt)[-1].raw


async def test_the_commands_show_usage_give_feedback_and_record_by_it(budgeted, tenant, tmp_path):
    staff = await tenant.client()
    good, poor = (budgeted.script(costing(10)) for _ in range(2))
    await staff.send(good, session=good)
    await staff.send(poor, session=poor, agent="unpriced")
    await staff.feedback(good, 1)

    def perdure(*arguments):
        env = budgeted.daemon.env | {"PERDURE_TOKEN": tenant.secrets["staff"]}
        return budgeted.daemon.cli(*arguments, env=env).stdout

    perdure("feedback", poor, "--score", "-1")
    perdure("eval", "record", "--max-score", "0", "--out", tmp_path)
    [summary] = tmp_path.glob("*/summary.json")
    assert [it["id"] for it in json.loads(summary.read_text())["results"]] == [poor]
    table = perdure("usage", "--by", "agent")
    assert (
        table.splitlines()[2].split() == ["unpriced", "1", "10", "unknown", "1", "0"]
        and "at least $" in table
    )
    rows = perdure("usage", "--by", "model", "--json").splitlines()
    assert json.loads(rows[1])["cost_usd"] is None
