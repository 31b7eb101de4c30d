"""Faults of the database and of the way to it, on daemons with the default settings.

Each checks what must hold afterwards, and returns the seconds from the fault to each sign of recovery.
`test_recovery.py` runs them as tests, and `recovery_time.py` prints their times.
"""

import asyncio
import contextlib
import time

import pytest

from perdure.client import Client, LostEventsError, UnreachableError
from perdure.kernel.events import Delta
from perdure.server.config import ServerConfig
from tests.server.replicas.pair import statuses, until_ready
from tests.support.daemon import TOKEN, Daemon, eventually
from tests.support.fault_proxy import FaultProxy
from tests.support.model_server import Call, Reply, ScriptedModel
from tests.support.postgres import Postgres, open_folder
from tests.support.shop_fixtures import Shop, finished, logged, of_type, pending
from tests.support.standby import ReplicatedPostgres

PATIENCE_S = 40  # Well over the aim, for a busy machine, and under the minute of a statement's own limit.
BACKENDS = "select from pg_stat_activity where backend_type = 'client backend' and pid <> pg_backend_pid()"
DROP_APP = "select pg_terminate_backend(pid) from pg_stat_activity where usename = 'app'"
SLOW_BODIES = """
create function slow() returns trigger language plpgsql as $$ begin perform pg_sleep(600); return new; end $$
"""
WIDE_TOOL = """
TEXT = []

async def wide() -> str:
    "Returns 124 MB, which is within the limit on one result."
    TEXT[:] = TEXT or ["\\U0001F600" * 31_000_000]
    return TEXT[0]
"""


class Stage:
    def __init__(self, stack):
        self.stack = stack
        self.folder = stack.enter_context(open_folder())
        self.shop = Shop(self.folder, stack.enter_context(ScriptedModel()))
        self.daemons = []

    async def postgres(self):
        return await self._enter(Postgres(self.folder / "database", tcp=True, settings={"fsync": "off"}))

    async def replicated(self, **options):
        return await self._enter(ReplicatedPostgres(self.folder / "database", **options))

    def proxy(self, server):
        return self.stack.enter_context(FaultProxy(server.port))

    async def daemon(self, url, tools=None):
        defaults = ServerConfig().model_dump(include={"lease_ttl_s", "poll_interval_s", "heartbeat_s"})
        options = self.shop.daemon_options(**defaults)
        options["files"]["wide.py"] = WIDE_TOOL
        config = self.shop.config(tools) if tools else self.shop.config()
        daemon = Daemon(self.folder / f"daemon-{len(self.daemons)}", url, config, **options)
        self.daemons.append(daemon)
        self.stack.callback(daemon.kill)
        await asyncio.to_thread(daemon.start)
        async with daemon.client() as client:
            await self.run_one(client)  # Its first model call imports an SDK.
        return daemon

    async def client(self, *daemons, **options):
        addresses = ",".join(daemon.address for daemon in daemons)
        client = await self.stack.enter_async_context(Client(addresses, TOKEN, **options))
        await client.whoami()
        return client

    async def start_deploying(self, client, *later_replies):
        """Start a session, and return its name and its gate once its tool has had its effect."""
        gate = self.shop.new_gate()
        name = self.shop.script(Call("deploy", {"gate": gate}), *later_replies, "Done.")
        await client.start(name, session=name)
        await eventually(lambda: self.shop.journal(name))
        return name, gate

    async def run_one(self, client):
        """A new session, with one tool call, from start to end."""
        name = self.shop.script(Call("deploy"), "Done.")
        await client.send(name, session=name)
        assert self.shop.journal(name) == ["deploy"]
        return name

    async def watch(self, client, name):
        """Follow a session until it is idle. Return the events so far, which grow, and the task."""

        async def follow():
            async for event in client.watch(name, until_idle=True):
                seen.extend([] if isinstance(event, Delta) else [event])

        seen = []
        task = asyncio.create_task(follow())
        self.stack.callback(task.cancel)
        await eventually(lambda: seen)
        return seen, task

    async def _enter(self, server):
        await asyncio.to_thread(server.__enter__)
        self.stack.push(server)
        return server


async def play(outage):
    async with contextlib.AsyncExitStack() as stack:
        stage = Stage(stack)
        try:
            seconds = await outage(stage)
        except BaseException:
            print(*(daemon.output for daemon in stage.daemons), sep="\n")
            raise
        assert not stage.shop.model.problems
        assert not [daemon.output for daemon in stage.daemons if "Traceback" in daemon.output]
        return seconds


async def timed(patience_s=PATIENCE_S, **signs):
    """Wait for all at once, and return how long each took."""

    async def seconds_until(sign):
        await sign
        return time.monotonic() - began

    began = time.monotonic()
    async with asyncio.timeout(patience_s):
        seconds = await asyncio.gather(*map(seconds_until, signs.values()))
    return {name.replace("_", " "): each for name, each in zip(signs, seconds, strict=True)}


async def a_write_over_statement_timeout(stage):
    postgres = await stage.postgres()
    daemon = await stage.daemon(f"{postgres.url()}?statement_timeout=2000")
    postgres.query(SLOW_BODIES)
    postgres.query("create trigger slow before insert on perdure.bodies for each row execute function slow()")
    client = await stage.client(daemon)
    name = stage.shop.script(Call("awkward", {"kind": "big", "size": 5_000_000}), "Done.")
    await client.start(name, session=name)
    await eventually(lambda: postgres.query(f"{BACKENDS} and wait_event = 'PgSleep'"))

    seconds = await timed(another_run_ends=stage.run_one(client), its_run_fails=finished(client, name))
    log = await client.log(name)
    assert (log[-1].reason, statuses(log)) == ("error", ["unknown"])
    assert "statement timeout" in of_type(log, "error")[0].message
    assert [line["session"] for line in daemon.logged("session stopped")] == [name]
    assert await client.cancel(name) == 0
    return seconds


async def results_of_over_one_gigabyte(stage):
    daemon = await stage.daemon((await stage.postgres()).url(), ["shop_tools:deploy", "wide:wide"])
    client = await stage.client(daemon, silence_s=180)
    name = stage.shop.script(Reply(*[Call("wide")] * 9), "Done.")
    await client.start(name, session=name)

    async def ended():
        return [event async for event in client.watch(name, until_idle=True)]

    seconds = await timed(180, another_run_ends=stage.run_one(client), its_run_ends=ended())
    log = await client.log(name, whole=False)
    assert (log[-1].reason, statuses(log)) == ("stop", ["completed"] * 9)
    last = await client.event(name, of_type(log, "tool_result")[-1].seq)
    assert last.content.endswith("more characters were cut]") and not daemon.logged("session stopped")
    return seconds


async def open_connections_go_silent(stage, sparing=None):
    postgres = await stage.postgres()
    proxy = stage.proxy(postgres)
    daemon = await stage.daemon(proxy.url())
    client = await stage.client(daemon)
    left_due = await stage.run_one(client)
    await asyncio.gather(*(client.sessions() for _ in range(20)))  # So that the pool has many to lose.
    name, gate = await stage.start_deploying(client, Call("deploy"))
    seen, watching = await stage.watch(client, name)

    proxy.silence(sparing)
    stage.shop.open_gate(gate)
    postgres.query("update perdure.sessions set wake_at = now() where id = $1", left_due)
    is_due = "select from perdure.sessions where id = $1 and wake_at is not null"
    seconds = await timed(
        the_run_ends=watching,
        a_new_run_ends=stage.run_one(client),
        a_due_session_is_claimed=eventually(lambda: not postgres.query(is_due, left_due)),
    )
    assert seen == await client.log(name) and statuses(seen) == ["completed"] * 2
    assert stage.shop.journal(name) == ["deploy"] * 2 and "went silent" in daemon.output
    return seconds


async def all_but_the_heartbeat_go_silent(stage):
    return await open_connections_go_silent(stage, sparing=b"with reaped as")


async def a_replica_is_cut_off(stage, sparing=None):
    postgres = await stage.postgres()
    proxy = stage.proxy(postgres)
    cut_off, other = await stage.daemon(proxy.url()), await stage.daemon(postgres.url())
    viewer, sender, approver = [await stage.client(cut_off, other) for _ in range(3)]
    name, gate = await stage.start_deploying(viewer, Call("deploy"))
    seen, watching = await stage.watch(viewer, name)
    inbox = await stage.stack.enter_async_context(contextlib.aclosing(approver.watch_approvals()))
    await anext(inbox)

    proxy.partitioned = True
    proxy.silence(sparing)
    stage.shop.open_gate(gate)
    asking = stage.shop.script(Call("refund", {"amount": 1}), "Done.")
    await (await stage.client(other)).start(asking, session=asking)
    seconds = await timed(
        readiness_fails=until_ready(cut_off, False),
        its_viewer_sees_the_run_end=watching,
        a_new_run_ends=stage.run_one(sender),
        its_inbox_moves=anext(change async for change in inbox if change.opened),
    )
    assert viewer.server == sender.server == approver.server == other.address
    assert seen == await viewer.log(name) and statuses(seen) == ["unknown", "completed"]
    with pytest.raises(UnreachableError, match="cannot reach its database"):
        await stage.client(cut_off, patience_s=0)

    proxy.heal()  # All that it sent meanwhile arrives late.
    await until_ready(cut_off)
    await stage.run_one(await stage.client(cut_off))
    assert seen == await viewer.log(name) and stage.shop.journal(name) == ["deploy"] * 2
    return seconds


async def only_the_heartbeat_gets_through(stage):
    return await a_replica_is_cut_off(stage, sparing=b"with reaped as")


async def a_partition_in_mid_commit(stage):
    postgres = await stage.postgres()
    proxy = stage.proxy(postgres)
    doomed, other = await stage.daemon(proxy.url()), await stage.daemon(postgres.url())
    name, gate = await stage.start_deploying(await stage.client(doomed), Call("deploy"))
    client = await stage.client(other)

    proxy.partition_in_commit(b"deployed")
    stage.shop.open_gate(gate)
    await eventually(lambda: postgres.query(f"{BACKENDS} and backend_xid is not null") and proxy.partitioned)
    doomed.kill()
    seconds = await timed(the_session_moves=logged(client, name, "tool_result"))
    assert statuses(await finished(client, name)) == ["unknown", "completed"]
    assert stage.shop.journal(name) == ["deploy"] * 2 and "vanished in mid-commit" in other.output
    return seconds


async def a_switchover_behind_one_address(stage):
    database = await stage.replicated()
    daemon = await stage.daemon(database.url())

    async def switch():
        await asyncio.to_thread(database.switch_over)
        await eventually(lambda: "it is read-only" in daemon.output)  # As while a DNS record is stale.
        await until_ready(daemon, False)
        database.front.target_port = database.primary.port

    return await _follows_the_primary(stage, database, daemon, switch)


async def a_switchover_between_listed_hosts(stage):
    database = await stage.replicated()
    hosts = f"127.0.0.1:{database.standby.port},127.0.0.1:{database.primary.port}"
    daemon = await stage.daemon(f"postgresql://postgres@{hosts}/postgres")
    return await _follows_the_primary(
        stage, database, daemon, lambda: asyncio.to_thread(database.switch_over)
    )


async def a_switchover_that_leaves_connections_open(stage):
    database = await stage.replicated()
    hosts = f"127.0.0.1:{database.primary.port},127.0.0.1:{database.standby.port}"
    daemon = await stage.daemon(f"postgresql://postgres@{hosts}/postgres?target_session_attrs=read-write")

    async def switch():
        database.query("alter system set default_transaction_read_only = on")
        database.query("select pg_reload_conf()")
        await eventually(lambda: "read-only transaction" in daemon.output)
        database.catch_up()
        database.standby.query("select pg_promote()")
        database.primary, database.standby = database.standby, database.primary

    return await _follows_the_primary(stage, database, daemon, switch)


async def _follows_the_primary(stage, database, daemon, switch):
    client = await stage.client(daemon)
    await asyncio.gather(*(client.sessions() for _ in range(20)))
    name, gate = await stage.start_deploying(client, Call("refund", {"amount": 1}))
    seen, watching = await stage.watch(client, name)

    await switch()
    database.replication.partition()  # So that a read from the old primary would be stale.
    stage.shop.open_gate(gate)
    seconds = await timed(the_run_goes_on=pending(client, name), a_new_run_ends=stage.run_one(client))
    await client.approve((await pending(client, name))[0].id)
    await watching
    assert seen == await client.log(name) and statuses(seen) == ["completed"] * 2
    assert stage.shop.journal(name) == ["deploy", "refund 1 0"] and not await client.approvals()
    await eventually(lambda: not database.standby.query(BACKENDS), PATIENCE_S)
    return seconds


async def a_failover_that_loses_commits(stage):
    database = await stage.replicated()
    daemon = await stage.daemon(database.url())
    client, shop = await stage.client(daemon), stage.shop
    idle = shop.script("One.", Call("deploy"), "Two.")
    await client.send(idle, session=idle)
    last_gate = shop.new_gate()
    running, first_gate = await stage.start_deploying(client, Call("deploy", {"gate": last_gate}))
    released, released_gate = await stage.start_deploying(client)
    unharmed, unharmed_gate = await stage.start_deploying(client)
    database.catch_up()

    database.replication.partition()
    shop.open_gate(first_gate)
    shop.open_gate(released_gate)
    await client.send("Lost.", session=idle)
    await finished(client, released)
    await eventually(lambda: len(shop.journal(running)) == 2)
    seen, watching = await stage.watch(client, running)
    seen_unharmed, watching_unharmed = await stage.watch(client, unharmed)
    await eventually(lambda: len(of_type(seen, "tool_call_start")) == 2)
    conversation = await stage.stack.enter_async_context(client.converse(idle))
    await anext(event async for event in conversation if event.type == "done" and event.text == "Two.")

    async def is_told(viewer):
        with pytest.raises(LostEventsError, match="lost its last commits"):
            await viewer

    await asyncio.to_thread(database.fail_over)
    seconds = await timed(
        viewers_are_told=asyncio.gather(is_told(watching), is_told(anext(conversation))),
        the_run_resumes=logged(client, running, "tool_result"),
        a_lost_release_is_mended=finished(client, released),
        a_command_applies=client.send("Again.", session=idle),
    )
    shop.open_gate(last_gate)
    shop.open_gate(unharmed_gate)
    await watching_unharmed
    assert seen_unharmed == await client.log(unharmed) and statuses(seen_unharmed) == ["completed"]
    assert (await logged(client, running, "diagnostic")).code == "events_lost"
    assert statuses(await finished(client, running)) == ["unknown", "completed"]
    assert shop.journal(running) == ["deploy"] * 3  # The second call's start was lost, so it ran again.
    assert shop.requests(idle)[-1].user_texts == [idle, "Again."]
    assert [line["session"] for line in daemon.logged("the database has lost events")] == [running]
    return seconds


async def a_synchronous_standby_is_lost(stage):
    database = await stage.replicated(synchronous=True)
    daemon = await stage.daemon(database.url())
    client, impatient = await stage.client(daemon), await stage.client(daemon, patience_s=0)
    name, gate = await stage.start_deploying(client, Call("deploy"))
    seen, watching = await stage.watch(client, name)
    late = stage.shop.script(Call("deploy"), "Done.")

    async def is_told_why():
        with pytest.raises(UnreachableError, match="wait for a synchronous standby"):
            await impatient.start(late, session=late, command_id="late")

    def waiting():
        return database.query(
            f"{BACKENDS.replace('select', 'select pid')} and wait_event = 'SyncRep' order by 1"
        )

    database.replication.partition()
    stage.shop.open_gate(gate)
    seconds = await timed(readiness_fails=until_ready(daemon, False), a_command_is_told_why=is_told_why())
    sending, backends = asyncio.create_task(client.send(late, session=late, command_id="late")), waiting()
    assert not (await asyncio.wait([sending], timeout=10))[0]  # Long enough for any timeout to come twice.
    assert waiting() == backends and len(backends) <= 4  # Commits, heartbeat, search and usage.
    assert seen == await client.log(name) and statuses(seen) == []  # It can be read, and shows nothing new.
    assert (stage.shop.journal(name), stage.shop.journal(late)) == (["deploy"], [])

    await asyncio.to_thread(database.fail_over)
    seconds |= await timed(after_a_failover_the_run_ends=watching)
    await sending
    assert seen == await client.log(name) and statuses(seen) == ["completed"] * 2
    assert (stage.shop.journal(name), stage.shop.journal(late)) == (["deploy"] * 2, ["deploy"])
    return seconds


async def too_few_connections(stage, limit=3):
    postgres = await stage.postgres()
    postgres.query("create role app login")
    postgres.query("create database app owner app")
    daemon = await stage.daemon(postgres.url("app").replace("postgres@", "app@"))
    client = await stage.client(daemon)

    async def keep_reading():
        while True:
            await client.sessions()

    for _ in range(20):
        stage.stack.callback(asyncio.create_task(keep_reading()).cancel)
    postgres.query(f"alter role app connection limit {limit}")
    postgres.query(DROP_APP)  # The reads are the first to connect again.
    [[dropped_at]] = postgres.query("select now()")
    renewed = "select from perdure.replicas where expires_at > $1::timestamptz + interval '6 s'"
    seconds = await timed(
        the_lease_is_renewed=eventually(lambda: postgres.query(renewed, dropped_at, url=postgres.url("app"))),
        five_runs_end=asyncio.gather(*(stage.run_one(client) for _ in range(5))),
    )
    await until_ready(daemon)
    assert "too few connections" in daemon.output
    return seconds


OUTAGES = (
    a_write_over_statement_timeout,
    results_of_over_one_gigabyte,
    open_connections_go_silent,
    all_but_the_heartbeat_go_silent,
    a_replica_is_cut_off,
    only_the_heartbeat_gets_through,
    a_partition_in_mid_commit,
    a_switchover_behind_one_address,
    a_switchover_between_listed_hosts,
    a_switchover_that_leaves_connections_open,
    a_failover_that_loses_commits,
    a_synchronous_standby_is_lost,
    too_few_connections,
)
