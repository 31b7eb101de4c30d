"""Schedules in the config: mistakes, reloads, restarts, and replicas whose configs differ."""

import json
import signal

import pytest

from perdure.client import RefusedError
from perdure.machine import SetupError
from perdure.server.config import load_config
from tests.support.daemon import agent_table, eventually
from tests.support.schedule_fixtures import POLLING, Clock, settled
from tests.support.shop_fixtures import finished

AGENTS = '[agents.a]\nmodel = "local"\n[agents.b]\nmodel = "local"\ntenants = ["acme"]\n'


def table(name, **keys):
    keys = {"prompt": "Hello.", "cron": "0 * * * *", **keys}
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in keys.items() if value is not None]
    return f"[schedules.{name}]\n" + "".join(lines)


async def reload(daemon, config, logged="reloaded"):
    count = len(daemon.logged(logged))
    daemon.configure(config)
    daemon.signal(signal.SIGHUP)
    await eventually(lambda: len(daemon.logged(logged)) > count)
    return daemon.logged(logged)[-1]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"cron": "30 25 * * *"}, "schedules.x.cron: the hour field cannot be '25'. It takes 0 to 23"),
        ({"timezone": "europe/oslo"}, "schedules.x.timezone: .* Did you mean 'Europe/Oslo'"),
        ({"timezone": "+02:00"}, "schedules.x.timezone: '\\+02:00' is not an IANA time zone"),
        ({"cron": None}, "schedules.x: give either cron or every_s"),
        ({"cron": None, "every_s": "15m"}, "schedules.x.every_s: must be a whole number"),
        ({"time_zone": "UTC"}, "unknown key. Did you mean 'timezone'"),
        ({"agent": None}, "schedules.x.agent: this key is required. The agents are: a, b"),
        ({"agent": "c"}, "schedules.x.agent: there is no agent 'c'"),
        ({"agent": "b"}, "schedules.x.tenant: the agent is open only to the tenants acme"),
    ],
)
def test_a_mistake_names_its_key_and_cause(tmp_path, keys, words):
    (path := tmp_path / "perdure.toml").write_text(AGENTS + table("x", **{"agent": "a"} | keys))

    with pytest.raises(SetupError, match=words):
        load_config(path)


def test_the_temporary_daemon_of_an_eval_has_no_schedules(tmp_path, monkeypatch):
    (path := tmp_path / "perdure.toml").write_text(AGENTS + table("x", agent="a"))
    assert list(load_config(path).schedules) == ["x"]

    monkeypatch.setenv("PERDURE_TEMPORARY", "1")
    assert load_config(path).schedules == {}


@pytest.mark.system
async def test_reloads_and_restarts(start_daemon, model_server, postgres, database_url):
    clock, agent = (
        Clock(postgres, database_url, "2030-01-07T06:10Z"),
        agent_table(model_server.always("Done.")),
    )
    config = agent + table("kept") + table("paused") + table("retimed")
    daemon = start_daemon(config + table("gone", cron="0 9 * * *"), server=POLLING, env={"TZ": "Asia/Tokyo"})
    async with daemon.client() as client:
        assert (await client.schedule("gone")).next_times[
            0
        ] == clock.now + 170 * 60  # UTC, not the machine's.
        await client.pause_schedule("paused")
        await client.create_schedule("made", "From the API.", cron="0 0 1 1 *")
        before = await client.schedules()

        bad = config + table("new") + table("gone", timezone="Mars/Olympus")
        refusal = await reload(daemon, bad, "the config was not reloaded, and the old agents stay")
        assert "not an IANA time zone" in refusal["problem"] and await client.schedules() == before

        await reload(daemon, config + table("made", cron="0 0 2 2 *"))
        assert (await client.schedule("gone")).status == "retired"
        assert (await client.schedule("made")).prompt == "From the API."
        found = [
            json.loads(line)
            for line in daemon.cli("doctor", "--json", *daemon.arguments[-4:]).stdout.splitlines()
        ]
        gone, made = (each["message"] for each in found if each["check"] == "schedules")
        assert gone.startswith("default/gone: This config lacks it") and "while admin's exists" in made
        with pytest.raises(RefusedError, match="No running daemon's config has it"):
            await client.trigger_schedule("gone")
        await client.delete_schedule("made")

        async def configs_applies():
            return [it for it in await client.schedules() if (it.name, it.created_by) == ("made", "")]

        await eventually(configs_applies)

        daemon.kill()
        clock.set("2030-01-07T09:20Z")
        daemon.configure(
            agent + table("kept", prompt="New.") + table("paused") + table("retimed", cron="5 * * * *")
        )
        daemon.start()

        firings = await settled(client, "kept", 3)
        assert [firing.outcome for firing in firings] == ["missed", "missed", "started"]
        [session] = await client.sessions()
        assert session.title.startswith("New.") and (await client.log(session.id))[1].by == "schedule:kept"
        assert (await client.schedule("paused")).status == "paused"
        assert await client.firings("retimed") == [] == await client.firings("gone")
        await client.delete_schedule("gone")


@pytest.mark.system
async def test_replicas_do_not_undo_each_others_schedules_in_a_rolling_restart(
    start_daemon, model_server, postgres, database_url
):
    clock, agent = (
        Clock(postgres, database_url, "2030-01-07T06:10Z"),
        agent_table(model_server.always("Done.")),
    )
    old = agent + table("changed", prompt="Old.") + table("removed")
    new = agent + table("changed", prompt="New.") + table("added")
    first = start_daemon(old, server=POLLING)
    second = start_daemon(new, server=POLLING)

    async with first.client() as client:

        async def prompts():
            return {it.name: it.prompt for it in await client.schedules() if it.status == "active"}

        assert await prompts() == {"added": "Hello.", "changed": "Old.", "removed": "Hello."}
        assert "configs differ" in (await client.schedule("changed")).problem
        clock.advance(3600)
        for name in await prompts():
            [firing] = await settled(client, name, 1)
            assert firing.outcome == "started"
            await finished(client, firing.session)  # Or the next firing would rightly be skipped.

        first.restart()  # Either version may apply after this crash, but then it stays.
        applied = await prompts()
        assert applied.keys() == {"added", "changed", "removed"}
        await reload(second, new)
        await reload(first, old)
        assert await prompts() == applied

        await reload(first, new)

        async def is_new():
            return await prompts() == {"added": "Hello.", "changed": "New."}

        await eventually(is_new)
        await reload(first, old)
        assert (await prompts())["changed"] == "New."
        second.stop()  # The release is rolled back.

        async def is_old():
            return await prompts() == {"changed": "Old.", "removed": "Hello."}

        await eventually(is_old)
        clock.advance(3600)
        for name in ("changed", "removed"):
            assert [firing.outcome for firing in await settled(client, name, 2)] == ["started"] * 2
        assert len(await client.firings("added")) == 1
