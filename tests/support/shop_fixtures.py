"""One daemon with a shop's agents, shared by the tests that need no config of their own."""

import contextlib
import itertools
import os
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, agent_table, eventually
from tests.support.model_server import HttpError, ScriptedModel, by_turn

_TOOLS = [f"shop_tools:{name}" for name in ("refund", "deploy", "wire", "lookup", "hog", "build", "awkward")]
_numbers = itertools.count(1)

with_and_without_a_crash = pytest.mark.parametrize(
    "crash", [False, pytest.param(True, marks=pytest.mark.system)], ids=["unbroken", "killed"]
)


class Shop:
    """The scripted model picks a conversation's script by its first message, so sessions don't mix."""

    def __init__(self, folder, model):
        self.folder = Path(folder)
        self.model = model.always(self._reply)
        self._scripts = {}
        self.daemon = None

    def config(self, tools=_TOOLS):
        keys = {
            "tools": [*tools, "read_file", "write_file", "ask_user"],
            "allow": ["write_file"],
            "max_turns": 500,
        }
        gated = keys | ({"ask": ["refund"]} if "shop_tools:refund" in tools else {})
        cap = (
            '[[agents.{}.rules]]\ntool = "refund"\ndecision = "deny"\nwhen = {{ amount = {{ gt = 1000 }} }}\n'
        )
        return "\n".join(
            [
                agent_table(self.model, "default", subagents=["helper"], **gated),
                cap.format("default") if "ask" in gated else "",
                agent_table(self.model, "helper", subagents=["helper"], system="You help.", **gated),
                agent_table(self.model, "hasty", approval_deadline_s=1, **gated),
                agent_table(self.model, "guarded", second_person=True, **gated),
                agent_table(self.model, "frugal", max_tokens=1000, **keys),
                agent_table(self.model, "cramped", context_window=8000, **keys),
                agent_table(self.model, "other", model="openai:second", **keys),
            ]
        )

    def daemon_options(self, **server):
        source = Path(__file__).with_name("shop_tools.py").read_text()
        return {
            "files": {"shop_tools.py": source},
            "env": {"SHOP_FOLDER": str(self.folder)},
            "server": server,
        }

    def script(self, *replies):
        """Register one reply per turn, the last repeating. Return a name for the prompt and the session."""
        name = f"s{os.getpid()}-{next(_numbers)}"
        self._scripts[name] = by_turn(*replies)
        return name

    @contextlib.contextmanager
    def replying(self, words, reply):
        """Give `reply` to any request that holds `words`, such as one for a summary."""
        self.model.always(lambda request: reply if words.encode() in request.raw else self._reply(request))
        try:
            yield
        finally:
            self.model.always(self._reply)

    def requests(self, name):
        return [request for request in self.model.requests if request.user_texts[:1] == [name]]

    def journal(self, session):
        path = self.folder / f"{session}.journal"
        return path.read_text().splitlines() if path.exists() else []

    def new_gate(self):
        return f"gate{next(_numbers)}"

    def open_gate(self, gate):
        (self.folder / gate).touch()

    def _reply(self, request):
        first = request.user_texts[0]
        script = self._scripts.get(first) or next(
            (s for n, s in self._scripts.items() if f"{n} " in first), None
        )
        return script(request) if script else HttpError(400, f"no script for {first[:200]!r}")


@pytest.fixture(scope="session")
def _shared_shop(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with ScriptedModel() as model:
        shop = Shop(folder, model)
        shop.database_url = postgres.create_database()
        options = shop.daemon_options(heartbeat_s=0.3)
        shop.daemon = Daemon(folder / "daemon", shop.database_url, shop.config(), **options)
        yield shop
        shop.daemon.kill()


@pytest.fixture
def shop(_shared_shop):
    """The shared shop, its daemon running. A test may kill and restart it."""
    shop, daemon = _shared_shop, _shared_shop.daemon
    if daemon.process is None or daemon.process.poll() is not None:
        daemon.start()
    printed = len(daemon.output)
    yield shop
    news, problems = daemon.output[printed:], shop.model.problems[:]
    shop.model.problems.clear()
    print(news)
    assert not problems
    assert "Traceback" not in news


@pytest.fixture
def own_shop(tmp_path, model_server):
    """A shop with no daemon yet: `start_daemon(own_shop.config(), **own_shop.daemon_options())`."""
    return Shop(tmp_path, model_server)


@pytest.fixture
async def client(shop):
    async with shop.daemon.client() as client:
        yield client


async def pending(client, session, count=1):
    """Wait until a session and its subagents have `count` requests pending, and return them."""

    async def enough():
        requests = await client.approvals(session=session)
        return requests if len(requests) == count else None

    return await eventually(enough)


async def finished(client, session):
    """Wait until no run is open, and return the whole log."""
    async for _ in client.watch(session, until_idle=True):
        pass
    return await client.log(session)


async def logged(client, session, type, count=1):
    """Wait until the log has `count` events of a type, and return the last of them."""
    async with client.watch(session, whole=True) as events:
        async for event in events:
            if event.type == type and (count := count - 1) == 0:
                return event


def of_type(events, type):
    return [event for event in events if event.type == type]
