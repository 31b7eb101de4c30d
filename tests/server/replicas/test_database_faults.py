"""Daemons while their database restarts, fills up, loses replies or sits behind a pooler."""

import asyncio
import contextlib
import subprocess
from pathlib import Path

import pytest

from perdure.storage import Database, check_projections
from tests.server.replicas.pair import open_pair, statuses, until_ready
from tests.storage.test_pgbouncer import is_listening, pooled_url, server  # noqa: F401 - Fixtures.
from tests.support.daemon import eventually, free_port
from tests.support.model_server import Call, Hold, Reply
from tests.support.postgres import Postgres, open_folder
from tests.support.shop_fixtures import finished, of_type, pending
from tests.support.storage_fixtures import ReplyLosingProxy

DROP_CONNECTIONS = """
select pg_terminate_backend(pid) from pg_stat_activity
where backend_type = 'client backend' and pid <> pg_backend_pid()
"""


@pytest.fixture(scope="module")
def _deaf_pair(tmp_path_factory):
    with (
        open_folder() as folder,
        Postgres(folder, settings={"fsync": "off"}) as postgres,
        open_pair(
            tmp_path_factory.mktemp("deaf"), postgres.url(), notifications=False, max_sessions=2
        ) as pair,
    ):
        pair.postgres = postgres
        yield pair


@pytest.fixture
async def pair(_deaf_pair):
    """Two daemons with a Postgres of their own, notifications off, and room for two sessions each."""
    async with _deaf_pair.in_use() as pair:
        yield pair


async def test_polling_alone_carries_deltas_cancels_and_approvals_between_replicas(pair):
    name = pair.shop.script(Call("refund", {"amount": 5}), Reply("Refunded", Hold()))
    await pair.on_a.start(name, session=name)
    [request] = await pending(pair.on_b, name)
    await pair.on_a.approve(request.id)
    async for event in pair.on_b.watch(name, until_idle=True):
        if event.type == "text_delta":
            await pair.on_b.cancel(name)
    assert (event.reason, pair.shop.journal(name)) == ("aborted", ["refund 5 0"])


async def test_sessions_beyond_every_replicas_room_wait_in_the_log(pair):
    gate = pair.shop.new_gate()
    names = [pair.shop.script(Call("deploy", {"gate": gate}), "Done.") for _ in range(10)]
    await asyncio.gather(*(pair.on_a.start(name, session=name) for name in names))
    await eventually(lambda: sum(len(pair.shop.journal(name)) for name in names) >= 4)

    owned = "select count(*) from perdure.sessions where owner is not null group by owner"
    assert [row[0] for row in pair.postgres.query(owned)] == [2, 2]
    pair.shop.open_gate(gate)
    assert [statuses(await finished(pair.on_b, name)) for name in names] == [["completed"]] * 10


async def test_work_pauses_and_readiness_fails_while_postgres_is_down_and_both_come_back(pair):
    name, gate = await pair.start_deploying(pair.on_a, Call("deploy"))
    viewing = asyncio.create_task(finished(pair.on_b, name))
    await asyncio.to_thread(pair.postgres.stop)
    try:
        await pair.until_ready(False)
        pair.shop.open_gate(gate)
        steering = asyncio.create_task(pair.on_b.steer(name, "Meanwhile."))
        assert not (await asyncio.wait([steering], timeout=2.5))[0]  # For longer than a lease.
        assert pair.shop.journal(name) == ["deploy"]
    finally:
        await asyncio.to_thread(pair.postgres.start)
    await pair.until_ready()
    await asyncio.gather(steering, viewing)

    assert statuses(await finished(pair.on_b, name)) == ["completed"] * 2
    assert pair.shop.journal(name) == ["deploy"] * 2
    assert pair.shop.requests(name)[-1].user_texts.count("Meanwhile.") == 1


async def test_connections_that_keep_dropping_lose_and_repeat_nothing(pair):
    name = pair.shop.script(*[Call("deploy")] * 10, "Done.")
    await pair.on_a.start(name, session=name)
    for calls in (2, 4, 6, 8):
        await eventually(lambda calls=calls: len(pair.shop.journal(name)) >= calls)
        await asyncio.to_thread(pair.postgres.query, DROP_CONNECTIONS)
    assert statuses(await finished(pair.on_b, name)) == ["completed"] * 10
    assert len(pair.shop.journal(name)) == 10


@pytest.mark.system
async def test_a_commit_whose_reply_is_lost_takes_effect_once(server, own_shop, start_daemon):  # noqa: F811
    async with ReplyLosingProxy(server.port) as proxy:
        url = server.url().replace(f":{server.port}/", f":{proxy.port}/")
        daemon = await asyncio.to_thread(
            start_daemon, own_shop.config(), database_url=url, **own_shop.daemon_options()
        )
        async with daemon.client() as client:
            for lost, marker in enumerate(
                [b"run_start", b"tool_call_start", b"deployed", b'"releases":true'], 1
            ):
                name = own_shop.script(Call("deploy"), "Done.")
                proxy.lose_reply_to(marker)
                await client.send(name, session=name)
                await eventually(lambda lost=lost: proxy.replies_lost == lost)
                log = await client.log(name)
                assert (statuses(log), len(of_type(log, "run_start"))) == (["completed"], 1)
                assert own_shop.journal(name) == ["deploy"]


@pytest.mark.system
async def test_twenty_sessions_run_through_pgbouncer_and_a_restart(server, pooled_url, tmp_path):  # noqa: F811
    with open_pair(tmp_path, pooled_url, lease_ttl_s=6) as pair:
        async with pair.in_use():
            steps = [Call("deploy")] * 5
            names = [
                pair.shop.script(*steps, Call("refund", {"amount": 1}), *steps, "Done.") for _ in range(20)
            ]
            for n, name in enumerate(names):
                await (pair.on_a, pair.on_b)[n % 2].start(name, session=name)
            await eventually(lambda: pair.shop.journal(names[-1]))
            await asyncio.to_thread(server.restart)
            for name in names:
                await pair.on_b.approve((await pending(pair.on_a, name))[0].id)
            for name in names:
                assert statuses(await finished(pair.on_a, name)) == ["completed"] * 11
                assert len(pair.shop.journal(name)) == 11
    async with await Database.connect(pooled_url) as database:
        assert database.target.pooled and await check_projections(database) == []


# A user namespace lets anyone mount a small file system. A second one makes Postgres's user not root.
ON_A_SMALL_DISK = """
mount -t tmpfs -o size=100m,mode=700 small "$1" && exec unshare --map-user=1000 --map-group=1000 sh -c '
    "$0/initdb" -D "$1/db" -U postgres -A trust -E UTF8 --no-locale --no-sync &&
    exec "$0/postgres" -D "$1/db" -k "" -h 127.0.0.1 -p "$2"' "$0" "$@"
"""


@pytest.fixture
async def small_disk(postgres, open_dir):
    """A Postgres on a file system of 100 MB: its URL, and a path on that file system."""
    port = free_port()
    command = ["unshare", "-rm", "sh", "-c", ON_A_SMALL_DISK, postgres.embedded.bin_dir, open_dir, str(port)]
    with subprocess.Popen(command) as process:
        try:
            await eventually(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None, "this test needs unprivileged user namespaces"
            yield (
                f"postgresql://postgres@127.0.0.1:{port}/postgres",
                Path(f"/proc/{process.pid}/root{open_dir}"),
            )
        finally:
            process.send_signal(3)  # SIGQUIT


@pytest.mark.system
async def test_a_full_disk_pauses_work_and_fails_readiness_until_there_is_room(
    small_disk, own_shop, start_daemon
):
    (url, disk), hold = small_disk, Hold()
    daemon = start_daemon(own_shop.config(), database_url=url, **own_shop.daemon_options())
    too_big_for_a_page = " ".join(str(hash(str(n))) for n in range(3000))
    name = own_shop.script(Reply(hold, too_big_for_a_page, Call("deploy")), "Done.")
    async with daemon.client() as client:
        await client.start(name, session=name)
        await hold.reached()
        with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while True:
                filler.write(bytes(2**20))
        hold.release()
        await eventually(lambda: "No space left on device" in daemon.output)
        await until_ready(daemon, False)
        assert own_shop.journal(name) == []

        (disk / "filler").unlink()
        await until_ready(daemon)
        assert statuses(await finished(client, name)) == ["completed"]
    assert (own_shop.journal(name), len(own_shop.requests(name))) == (["deploy"], 2)
