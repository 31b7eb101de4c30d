"""A real Postgres primary with a real streaming standby, and the ways in which one replaces the other."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

from perdure.server.embedded import host as postgres_host
from tests.support.fault_proxy import FaultProxy
from tests.support.postgres import Postgres

_WAIT_TIMEOUT_S = 60.0


class ReplicatedPostgres:
    """`primary` and `standby`, each a `Postgres` in `folder`. Its methods block.

    `front` is a proxy that leads to whichever is the primary, as a managed service's address does.
    `replication` is the proxy through which the standby streams: partition it to make the standby lag.
    With `synchronous`, a commit waits for the standby whenever there is one.
    """

    def __init__(self, folder, *, synchronous=False, settings=None):
        self.standby = None
        self._folder = Path(folder)
        self._synchronous = synchronous
        self._settings = {"fsync": "off", "wal_keep_size": "256MB", **(settings or {})}
        self._settings["wal_retrieve_retry_interval"] = "100ms"
        self._numbers = itertools.count(1)
        self._stack = contextlib.ExitStack()

    def url(self, database="postgres"):
        return self.front.url(database)

    def query(self, sql, *arguments):
        return self.primary.query(sql, *arguments)

    def add_standby(self):
        """Copy the primary, and return once the copy has caught up. There must be no standby yet."""
        folder = self._new_folder()
        cluster, user = folder / "postgres", postgres_host.choose_user(folder / "postgres")
        postgres_host.make_private_folder(cluster, user)
        command = [self.primary.embedded.bin_dir / "pg_basebackup", "--no-sync", "--checkpoint=fast"]
        identity = {"user": user[0], "group": user[1]} if user else {}
        subprocess.run([*command, "-D", cluster, "-d", self.primary.url()], check=True, cwd="/", **identity)
        self._follow(self._server_in(folder))

    def catch_up(self):
        """Wait until the standby has all that the primary has now."""
        [[lsn]] = self.primary.query("select pg_current_wal_lsn()")
        _until(lambda: self.standby.query("select pg_last_wal_replay_lsn() >= $1", lsn)[0][0])

    def fail_over(self):
        """Crash the primary and promote the standby as it is. `add_standby` makes the next one."""
        old = self.primary
        os.kill(old.embedded.pid, signal.SIGQUIT)
        old.stop()
        self._promote()
        self.front.target_port = self.primary.port
        shutil.rmtree(old.folder / "postgres")

    def switch_over(self):
        """Swap the two, losing nothing. `front` leads to the old primary until it is redirected."""
        old = self.primary
        old.stop()  # A clean shutdown waits for the standby to have everything.
        self._promote()
        self._follow(old)

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self.primary = self._server_in(self._new_folder())
            self.primary.start()
            self.front = self._stack.enter_context(FaultProxy(self.primary.port))
            self.replication = self._stack.enter_context(FaultProxy(self.primary.port))
            self.add_standby()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self.replication.heal()  # Or a primary that shuts down would wait for its standby.
        self._stack.close()

    def _promote(self):
        self.primary, self.standby = self.standby, None
        self._set_synchronous_standbys("")
        self.replication.cut()
        self.replication.heal()
        assert self.primary.query("select pg_promote()")[0][0]

    def _follow(self, server):
        cluster = server.folder / "postgres"
        self.replication.target_port = self.primary.port
        (cluster / "standby.signal").touch()
        with (cluster / "postgresql.auto.conf").open("a") as settings:
            settings.write(f"primary_conninfo = '{self.replication.url()}'\n")
        server.start()
        self.standby = server
        if self._synchronous:
            self._set_synchronous_standbys("*")
            _until(lambda: self.query("select from pg_stat_replication where sync_state = 'sync'"))
        self.catch_up()

    def _set_synchronous_standbys(self, names):
        self.query(f"alter system set synchronous_standby_names = '{names}'")
        self.query("select pg_reload_conf()")

    def _new_folder(self):
        folder = self._folder / f"server-{next(self._numbers)}"
        folder.mkdir(parents=True)
        return folder

    def _server_in(self, folder):
        server = Postgres(folder, tcp=True, settings=self._settings)
        self._stack.callback(server.stop)
        return server


def _until(condition):
    deadline = time.monotonic() + _WAIT_TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "the standby did not catch up"
        time.sleep(0.02)
