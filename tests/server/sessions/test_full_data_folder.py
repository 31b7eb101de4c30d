"""The daemon's own folder fills up, while Postgres is elsewhere and well."""

import contextlib
import subprocess
from pathlib import Path

import pytest

from tests.server.sessions.helpers import metric, until_metric
from tests.support import daemon as daemons
from tests.support.daemon import eventually, free_port
from tests.support.model_server import Call
from tests.support.postgres import Postgres
from tests.support.shop_fixtures import of_type

pytestmark = pytest.mark.system

MOUNT = 'mount -t tmpfs -o size=4m,mode=700 small "$0" && echo mounted && exec cat'


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """A file system of 4 MB where the first daemon's data folder will be. Yields a way into it."""
    folder = tmp_path / "daemon1/data"
    folder.mkdir(parents=True)
    command = ["unshare", "-rm", "sh", "-c", MOUNT, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "this test needs unprivileged user namespaces"
        inside = ["nsenter", "-U", "-m", "--preserve-credentials", f"-t{holder.pid}", f"--wd={folder.parent}"]
        monkeypatch.setattr(daemons, "PERDURE", [*inside, *daemons.PERDURE])
        yield Path(f"/proc/{holder.pid}/root{folder}")


@pytest.fixture
def database_url(open_dir):
    """On loopback, since root cannot reach another user's socket from inside a user namespace."""
    with Postgres(open_dir, tcp=True, settings={"fsync": "off"}) as server:
        yield server.url()


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


async def test_a_full_data_folder_is_named_and_deleting_makes_room(small_disk, own_shop, start_daemon):
    daemon = start_daemon(own_shop.config(), **own_shop.daemon_options(metrics=f"127.0.0.1:{free_port()}"))

    async def write(client, size):
        name = own_shop.script(Call("write_file", {"path": "a", "content": "x" * size}), "Done.")
        await client.send(name, session=name)
        return name, of_type(await client.log(name), "tool_result")[0]

    async with daemon.client() as client:
        large, _ = await write(client, 200_000)
        fill(small_disk)
        [line] = await eventually(lambda: daemon.logged("the data folder is full"))
        assert line["folder"] == str(daemon.data_dir)
        await until_metric(daemon, "perdure_data_folder_free_bytes", lambda free: free == 0)
        _, refused = await write(client, 50_000)
        assert refused.status == "failed" and "No space left" in refused.content
        assert (await client.send(own_shop.script("Fine."))).text == "Fine."

        daemon.restart()
        fill(small_disk)
        assert await client.delete(large) == [large]
        assert (await write(client, 50_000))[1].status == "completed"
        assert await metric(daemon, "perdure_failures_total") == 1  # The note of the erasure.
        (small_disk / "filler").unlink()
        await eventually(lambda: daemon.logged("the data folder has room again"))
    assert "database" not in daemon.output.lower()


def test_a_daemon_that_cannot_set_its_folder_up_names_it(small_disk, own_shop, start_daemon):
    fill(small_disk)
    daemon = start_daemon(own_shop.config(), wait=False, **own_shop.daemon_options())
    assert daemon.process.wait(60) and f"data folder {daemon.data_dir}: No space left" in daemon.output
