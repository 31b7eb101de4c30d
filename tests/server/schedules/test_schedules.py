"""Each rule of schedules, on one daemon whose schedules go by the test's clock."""

import ast
import asyncio
import re
from pathlib import Path

import pytest

from perdure.client import RefusedError, SyncClient
from perdure.server.config import load_config
from perdure.server.config.timetable import Timetable
from tests.support.daemon import eventually
from tests.support.schedule_fixtures import at, settled
from tests.support.shop_fixtures import finished, of_type, pending


@pytest.fixture
async def client(office):
    async with office.daemon.client() as client:
        yield client


@pytest.fixture
async def approver(office, client):
    token = await client.create_token(f"ada{office.clock.now:.0f}", ["approve"])
    async with office.daemon.client(token.secret) as approver:
        yield approver


def outcomes(firings):
    return [firing.outcome for firing in firings]


async def tick(office, client, name, count, seconds=60):
    office.clock.advance(seconds)
    return await settled(client, name, count)


async def test_a_firing_tells_the_model_its_nominal_time_and_erasing_it_does_not_repeat_it(office, client):
    office.clock.set("2030-06-07T04:00Z")  # A Friday.
    made = await client.create_schedule("digest", "Summarise.", cron="30 7 * * 1-5", timezone="Europe/Oslo")
    assert made.next_times == tuple(at(f"2030-06-{day}T05:30Z") for day in ("07", "10", "11"))
    assert (made.description, made.agent) == ("At 07:30 on Monday through Friday", "default")

    office.clock.set("2030-06-07T05:50Z")
    [firing] = await settled(client, "digest", 1)
    [start] = of_type(await finished(client, firing.session), "run_start")

    assert (firing.session, firing.nominal_time) == ("digest-20300607T053000Z", made.next_times[0])
    assert (start.command_id, start.by) == ("schedule:digest:2030-06-07T05:30:00Z", "admin")
    assert office.model.requests[-1].user_texts == [
        "Summarise.\n\n[The schedule digest fired for Friday 2030-06-07T07:30:00+02:00 (Europe/Oslo).]"
    ]
    assert (await client.schedule("digest")).last_firing.run_status == "stop"

    await client.delete(firing.session)
    office.clock.set("2030-06-10T05:30Z")
    old, new = await settled(client, "digest", 2)
    assert (old.outcome, old.run_status) == ("started", "deleted")
    assert [session.id for session in await client.sessions(search="digest-")] == [new.session]


@pytest.mark.parametrize(("catch_up_s", "last"), [(600, "started"), (599, "missed")])
async def test_after_downtime_only_the_latest_time_fires_and_only_in_the_window(
    office, client, catch_up_s, last
):
    began = office.clock.now
    await client.create_schedule("late", "Hello.", cron="0 * * * *", catch_up_s=catch_up_s)

    firings = await tick(office, client, "late", 3, 3 * 3600 + 600)

    assert outcomes(firings) == ["missed", "missed", last]
    assert [firing.nominal_time - began for firing in firings] == [3600, 7200, 10_800]
    assert (
        last == "started" or firings[-1].reason == "it would have started 600 s late, and catch_up_s is 599"
    )


async def test_the_record_is_bounded_and_says_what_it_leaves_out(office, client):
    await client.create_schedule("often", "Hello.", every_s=1, catch_up_s=0, overlap="allow")

    first, *rest = await tick(office, client, "often", 102, 5000)
    assert "so were any times between this and" in first.reason
    assert outcomes(rest) == ["missed"] * 100 + ["started"]

    office.clock.query("update perdure.schedules set firings = firings + 997 where name = 'often'")
    office.clock.advance(1)
    count = "select count(*) from perdure.firings where command_id like 'schedule:often:%'"
    await eventually(lambda: office.clock.query(count)[0][0] == 3)  # Those numbered 101, 102 and 1,100.


@pytest.mark.parametrize("session", ["", "shared"])
async def test_a_run_that_waits_for_approval_silences_a_schedule_and_the_record_says_so(
    office, client, approver, session
):
    await client.create_schedule("skips", "Refund.", every_s=60, session=session and "skips")
    [first] = await tick(office, client, "skips", 1)
    [request] = await pending(client, first.session)

    _, skipped = await tick(office, client, "skips", 2)
    schedule = await client.schedule("skips")
    assert (skipped.outcome, skipped.reason) == (
        "skipped",
        f"the run in session {first.session} was still waiting",
    )
    assert (schedule.open_session, schedule.open_status, schedule.is_held_up) == (
        first.session,
        "waiting",
        True,
    )

    with pytest.raises(RefusedError, match="someone else must approve"):  # Its maker is no second person.
        await client.approve(request.id)
    await approver.approve(request.id)
    await finished(client, first.session)
    *_, third = await tick(office, client, "skips", 3)
    assert third.outcome == "started" and (third.session == first.session) == bool(session)


async def test_a_run_that_sleeps_is_open(office, client):
    await client.create_schedule("naps", "Sleep.", every_s=60)
    [first] = await tick(office, client, "naps", 1)

    async def is_parked():
        sql = "select from perdure.sessions where id = $1 and wake_at > now() + interval '23 hours'"
        return await asyncio.to_thread(office.clock.query, sql + " and owner is null", first.session)

    await eventually(is_parked)
    assert outcomes(await tick(office, client, "naps", 2)) == ["started", "skipped"]


async def test_a_follow_up_in_an_old_firings_session_does_not_count_as_its_run(office, client):
    await client.create_schedule("chatty", "Hello.", every_s=60, overlap="replace")
    [first] = await tick(office, client, "chatty", 1)
    await finished(client, first.session)
    await client.start("Refund.", session=first.session)
    await pending(client, first.session)

    assert outcomes(await tick(office, client, "chatty", 2)) == ["started", "started"]
    assert (await client.session(first.session)).status == "waiting"


@pytest.mark.parametrize("session", ["", "shared"])
async def test_one_firing_is_queued_until_the_run_ends_however_long_that_takes(
    office, client, approver, session
):
    await client.create_schedule(
        "queues", "Refund.", cron="0 * * * *", overlap="queue", session=session and "queues"
    )
    [first] = await tick(office, client, "queues", 1, 3600)
    [request] = await pending(client, first.session)
    await tick(office, client, "queues", 2, 3600)
    assert outcomes(await tick(office, client, "queues", 3, 7000)) == ["started", "queued", "skipped"]

    await approver.approve(request.id)

    async def has_started():
        return outcomes(await client.firings("queues")) == ["skipped", "started", "started"]

    await eventually(has_started)
    assert outcomes(await tick(office, client, "queues", 4, 200))[-1] == "queued"
    await client.pause_schedule("queues")
    assert (await client.firings("queues"))[0].reason == "admin paused the schedule before it could start"


@pytest.mark.parametrize("session", ["", "shared"])
async def test_replace_starts_once_the_cancelled_run_has_ended(office, client, session):
    await client.create_schedule(
        "swaps", "Refund.", every_s=60, overlap="replace", session=session and "swaps"
    )
    [first] = await tick(office, client, "swaps", 1)
    await pending(client, first.session)

    async def has_started():
        return outcomes(await client.firings("swaps")) == ["started", "started"]

    office.clock.advance(60)
    await eventually(has_started)

    [done] = of_type(await client.log(first.session), "done")
    second = of_type(await client.log((await client.firings("swaps"))[0].session), "run_start")[-1]
    assert done.reason == "aborted" and done.time <= second.time


async def test_allow_runs_side_by_side(office, client):
    await client.create_schedule("both", "Refund.", every_s=60, overlap="allow")
    await tick(office, client, "both", 1)

    for firing in await tick(office, client, "both", 2):
        await pending(client, firing.session)


async def test_a_resume_or_new_times_start_from_now_and_a_new_prompt_does_not(office, client):
    began = office.clock.now
    await client.create_schedule("moves", "Hello.", every_s=600)
    paused = await client.pause_schedule("moves")
    assert (paused.status, paused.paused_by, paused.next_times) == ("paused", "admin", ())
    assert (await client.create_schedule("moves", "Hi.", every_s=900, replace=True)).status == "paused"

    office.clock.advance(1000)
    assert (await client.resume_schedule("moves")).next_times[0] == began + 1800
    assert (await client.create_schedule("moves", "Hi.", every_s=60, replace=True)).next_times[
        0
    ] == began + 1020
    await client.create_schedule("moves", "Goodbye.", every_s=60, replace=True)

    [firing] = await tick(office, client, "moves", 1, 20)
    assert (await client.session(firing.session)).title.startswith("Goodbye.")


async def test_a_trigger_applies_once_keeps_the_overlap_rule_and_works_while_paused(office, client):
    await client.create_schedule("manual", "Refund.", every_s=60)
    await client.pause_schedule("manual")

    repeats = await asyncio.gather(*(client.trigger_schedule("manual", command_id="same") for _ in range(3)))
    others = await asyncio.gather(*(client.trigger_schedule("manual") for _ in range(3)))

    assert {(it.outcome, it.triggered_by, it.session) for it in repeats} == {
        ("started", "admin", repeats[0].session)
    }
    assert outcomes(others) == ["skipped"] * 3
    assert "was triggered by hand" in (await client.session(repeats[0].session)).title
    await settled(client, "manual", 4)


async def test_a_firing_that_is_refused_is_recorded_as_failed_and_the_next_is_tried(office, client):
    schedule = await client.create_schedule("taken", "Hello.", every_s=60)
    await client.create_session(f"taken-{schedule.local(schedule.next_times[0]):%Y%m%dT%H%M%SZ}")

    await tick(office, client, "taken", 1)
    failed, started = await tick(office, client, "taken", 2)

    assert (failed.outcome, started.outcome) == (
        "failed",
        "started",
    ) and "someone else has made" in failed.reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cron": "61 * * * *"}, "cron: the minute field cannot be '61'"),
        ({"cron": ""}, "give either cron or every_s"),
        ({"every_s": 60}, "and not both"),
        ({"cron": "", "every_s": 0}, "every_s: must be greater than 0"),
        ({"timezone": "Oslo"}, "'Oslo' is not an IANA time zone.*Did you mean 'Europe/Oslo'"),
        ({"timezone": "localtime"}, "not an IANA time zone"),
        ({"timezone": "../../etc/passwd"}, "not an IANA time zone"),
        ({"overlap": "que"}, "Did you mean 'queue'"),
        ({"prompt": ""}, "prompt: it is required"),
        ({"prompt": "a\0"}, "no NUL"),
        ({"prompt": "é" * 16_001}, "32,002 bytes, over the limit of 32,000"),
        ({"name": "a b"}, "name: a name has"),
        ({"session": "a/b"}, "session: an id has"),
        ({"catch_up_s": 2**32 - 1}, "catch_up_s: must be less than"),
        ({"agent": "nobody"}, "there is no agent 'nobody'"),
        ({"agent": "closed"}, "not open to tenant 'default'"),
        ({"replace": False}, "there is a schedule 'kept' already"),
        ({"name": "leap-day"}, "is in a running daemon's config; change it there"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
async def test_a_bad_definition_is_refused_with_its_cause_and_changes_nothing(client, changes, cause):
    await client.create_schedule("kept", "Hello.", cron="0 0 1 1 *")
    before = await client.schedules()

    with pytest.raises(RefusedError, match=cause):
        await client.create_schedule(
            **{"name": "kept", "prompt": "Hi.", "cron": "0 * * * *", "replace": True} | changes
        )

    assert await client.schedules() == before


async def test_a_tenant_has_its_own_schedules_and_at_most_a_thousand(office, client):
    token = await client.create_token("boss", ["admin"], tenant="acme")
    async with office.daemon.client(token.secret) as acme:
        for _ in range(2):
            await acme.create_schedule(
                "leap-day", "Hello.", cron="0 0 29 2 *", agent="closed", command_id="once"
            )
        firing = await acme.trigger_schedule("leap-day")
        assert (await acme.session(firing.session)).agent == "closed"
        assert await client.firings("leap-day") == [] == await client.sessions(search=firing.session)

        same = (
            "tenant, agent, prompt, cron, every_s, timezone, overlap, catch_up_s, session, digest, created_by"
        )
        office.clock.query(
            f"insert into perdure.schedules ({same}, name, command_id, paused_by) "
            f"select {same}, n, '', 'boss' from perdure.schedules, generate_series(1, 999) n "
            "where tenant = 'acme'"
        )
        assert len({schedule.name for schedule in await acme.schedules()}) == 1000
        with pytest.raises(RefusedError, match="may have 1,000 schedules"):
            await acme.create_schedule("more", "Hello.", every_s=60)


def test_the_blocking_client_deletes_a_schedule_but_not_the_configs(office):
    with SyncClient(office.daemon.address, office.daemon.token) as client:
        client.create_schedule("brief", "Hello.", every_s=60)
        session = client.trigger_schedule("brief").session
        client.delete_schedule("brief")

        assert client.session(session) and [it.name for it in client.schedules()] == ["leap-day"]
        with pytest.raises(RefusedError, match="pause it, or take it out of the config"):
            client.delete_schedule("leap-day")


async def test_the_manuals_examples_work(office, monkeypatch, tmp_path, capsys):
    page = (Path(__file__).parents[3] / "docs/schedules.md").read_text()
    examples = dict(re.findall(r"```(toml|python)\n(.*?)```", page, re.DOTALL))
    monkeypatch.setenv("PERDURE_SERVER", office.daemon.address)
    monkeypatch.setenv("PERDURE_TOKEN", office.daemon.token)

    await eval(compile(examples["python"], "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    (tmp_path / "perdure.toml").write_text(examples["toml"])

    assert "started stock-" in capsys.readouterr().out
    assert list(load_config(tmp_path / "perdure.toml").schedules) == ["digest"]
    assert [
        Timetable(line).describe() for line in re.findall(r"^\| `([\d*][^`]+)` \|", page, re.MULTILINE)
    ] == [
        "Every 15th minute from 09:00 through 17:59 on Monday through Friday",
        "At 06:00 on the first and the 15th day of month",
        "At 18:00 on the last day of every month",
        "At 09:00 on the second Monday of the month",
    ]
