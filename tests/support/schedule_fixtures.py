"""A daemon whose schedules go by a clock that the test sets."""

from datetime import datetime
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, agent_table, eventually, free_port
from tests.support.model_server import Call, ScriptedModel

# A daemon sleeps by its own clock until the next time. With notifications off it also polls, and sees a jump.
POLLING = {"notifications": False, "poll_interval_s": 0.05}
TOOLS = {"shop_tools.py": Path(__file__).with_name("shop_tools.py").read_text()}


class Clock:
    """Takes the place of the one SQL function from which schedules read the time. It stands still."""

    def __init__(self, postgres, url, start):
        self.query = lambda sql, *arguments: postgres.query(sql, *arguments, url=url)
        self.query("create table public.clock as select now() as at")
        self.query(
            "create or replace function perdure.clock() returns timestamptz language sql stable "
            "as 'select at from public.clock'"
        )
        self.set(start)

    def set(self, moment):
        self.now = at(moment) if isinstance(moment, str) else moment
        self.query("update public.clock set at = to_timestamp($1)", self.now)

    def advance(self, seconds):
        self.set(self.now + seconds)


def at(text):
    return datetime.fromisoformat(text).timestamp()


def reply(request):
    """The prompt "Refund" leads to a call that waits for approval, and "Sleep" to a sleep."""
    if request.user_texts[-1].startswith("Sleep"):
        return Call("sleep", {"seconds": 86_400})
    if request.user_texts[-1].startswith("Refund") and request.messages[-1].role == "user":
        return Call("refund", {"amount": 5})
    return "Done."


def agents(model, **keys):
    return agent_table(model, tools=["shop_tools:refund", "sleep"], ask=["refund"], **keys)


async def settled(client, name, count):
    """Wait until a schedule has `count` firings and none is on its way, and return them, oldest first."""

    async def found():
        firings = (await client.firings(name, limit=1000))[::-1]
        is_moving = any(firing.outcome in ("pending", "starting") for firing in firings)
        return firings if len(firings) >= count and not is_moving else None

    firings = await eventually(found)
    assert len(firings) == count, firings
    return firings


class Office:
    """One schedule is in the config, and is not due for two years."""

    def __init__(self, postgres, folder, model):
        self.model = model.always(reply)
        self.url = postgres.create_database(migrated=True)
        self.clock = Clock(postgres, self.url, "2030-01-07T06:00Z")
        config = agents(model, second_person=True) + agent_table(model, "closed", tenants=["acme"])
        config += '[schedules.leap-day]\nprompt = "Count the days."\ncron = "0 9 29 2 *"\n'
        self.web = f"127.0.0.1:{free_port()}"
        options = {"server": POLLING, "files": TOOLS, "env": {"SHOP_FOLDER": str(folder)}, "web": self.web}
        self.daemon = Daemon(folder, self.url, config, **options)


@pytest.fixture(scope="module")
def _office(postgres, tmp_path_factory):
    with ScriptedModel() as model:
        office = Office(postgres, tmp_path_factory.mktemp("office"), model)
        office.daemon.start()
        yield office
        office.daemon.kill()


@pytest.fixture
def office(_office):
    """Its clock is on a full hour that no other test has used. The test's schedules are deleted after it."""
    printed = len(_office.daemon.output)
    _office.clock.set((_office.clock.now // 3600 + 1) * 3600)
    yield _office
    _office.clock.query("delete from perdure.schedules where created_by <> ''")
    print(news := _office.daemon.output[printed:])
    assert "Traceback" not in news and "schedules failed" not in news
