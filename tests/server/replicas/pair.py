"""Two daemons with the shop's agents on one database. Only `a` has the agent `rare`."""

import asyncio
import contextlib
import signal

import asyncpg
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.daemon import Daemon, agent_table, eventually
from tests.support.model_server import Call, ScriptedModel
from tests.support.shop_fixtures import Shop


class Pair:
    def __init__(self, shop, database_url, server):
        self.shop = shop
        self.database_url = database_url
        rare = agent_table(shop.model, "rare", tools=["shop_tools:refund"], ask=["refund"])
        options = shop.daemon_options(**{"lease_ttl_s": 2, "heartbeat_s": 0.3, **server})
        self.a = Daemon(shop.folder / "a", database_url, f"{shop.config()}\n{rare}", **options)
        self.b = Daemon(shop.folder / "b", database_url, shop.config(), **options)
        self.daemons = (self.a, self.b)

    def start(self):
        """Start whichever is not running."""
        down = [daemon for daemon in self.daemons if not daemon.process or daemon.process.poll() is not None]
        for daemon in [daemon.start(wait=False) for daemon in down]:
            daemon.wait_until_ready()

    @contextlib.asynccontextmanager
    async def in_use(self):
        """Give one test both daemons, with a client of each as `on_a` and `on_b`."""
        await asyncio.to_thread(self.start)
        printed = [len(daemon.output) for daemon in self.daemons]
        async with self.a.client() as self.on_a, self.b.client() as self.on_b:
            await eventually(self._both_are_members)  # Readiness lags, if the last test froze one.
            await self.until_ready()
            yield self
        for daemon in self.daemons:
            daemon.signal(signal.SIGCONT)
        news = "".join(daemon.output[start:] for daemon, start in zip(self.daemons, printed, strict=True))
        print(news)
        assert "Traceback" not in news and not self.shop.model.problems

    async def until_ready(self, wanted=True):
        for daemon in self.daemons:
            await until_ready(daemon, wanted)

    async def is_released(self, session):
        return await self._value("select owner is null from perdure.sessions where id = $1", session)

    async def start_deploying(self, client, *later_replies):
        """Start a session, and return its name and its gate once its tool has had its effect."""
        gate = self.shop.new_gate()
        name = self.shop.script(Call("deploy", {"gate": gate}), *later_replies, "Done.")
        await client.start(name, session=name)
        await eventually(lambda: self.shop.journal(name))
        return name, gate

    async def _both_are_members(self):
        return await self._value("select count(*) = 2 from perdure.replicas where expires_at > now()")

    async def _value(self, sql, *arguments):
        connection = await asyncpg.connect(self.database_url, statement_cache_size=0)
        try:
            return await connection.fetchval(sql, *arguments)
        finally:
            await connection.close()


@contextlib.contextmanager
def open_pair(folder, database_url, **server):
    with ScriptedModel() as model:
        pair = Pair(Shop(folder, model), database_url, server)
        try:
            yield pair
        finally:
            for daemon in pair.daemons:
                daemon.kill()


async def until_ready(daemon, wanted=True):
    async with grpc.aio.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:

        async def is_as_wanted():
            reply = await health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(), wait_for_ready=True
            )
            return (reply.status == reply.SERVING) == wanted

        await eventually(is_as_wanted)


async def text_until(events, ending):
    """Read a stream until its deltas end with `ending`, and return them joined."""
    text = ""
    while not text.endswith(ending):
        event = await anext(events)
        text += event.text if event.type == "text_delta" else ""
    return text


def statuses(log):
    return [event.status for event in log if event.type == "tool_result"]
