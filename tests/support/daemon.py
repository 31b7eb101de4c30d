"""A real `perdure serve` process for a test to talk to, kill and restart."""

import asyncio
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from perdure.client import Client

TOKEN = "test-admin-token"
WAIT_TIMEOUT_S = 60.0
PERDURE = [sys.executable, "-m", "perdure.cli"]


class Daemon:
    """A daemon whose `perdure.toml`, modules and data folder are in `folder`. Its port survives restarts.

    With `database_url=None` it runs its embedded Postgres. `config` is the file's text; `server` adds keys
    to its [server] table, in which the intervals are short. The blocking methods work in async tests too.
    """

    def __init__(
        self, folder, database_url, config, *, server=None, files=None, env=None, web="off", flags=()
    ):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = self.folder / "data"
        self.address = f"127.0.0.1:{free_port()}"
        self.token = TOKEN
        self.process = None
        self.env = {**os.environ, "PERDURE_SERVER": self.address, "PERDURE_TOKEN": TOKEN, **(env or {})}
        self.arguments = ["--listen", self.address, "--web", web, "--data-dir", str(self.data_dir), *flags]
        self.arguments += ["--database", database_url] if database_url else []
        self._server = {"poll_interval_s": 0.2, "log_format": "json", **(server or {})}
        self._log_path = self.folder / "daemon.log"
        for name, text in (files or {}).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.configure(config)

    def configure(self, config):
        table = "".join(f"{key} = {json.dumps(value)}\n" for key, value in self._server.items())
        (self.folder / "perdure.toml").write_text(f"[server]\n{table}\n{config}")

    def start(self, wait=True):
        self._ready_before = len(self.logged("ready"))
        with self._log_path.open("ab") as log:
            command = [*PERDURE, "serve", *self.arguments]
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self.wait_until_ready() if wait else self

    def wait_until_ready(self):
        deadline = time.monotonic() + WAIT_TIMEOUT_S
        while len(self.logged("ready")) == self._ready_before:
            assert self.process.poll() is None, f"the daemon exited:\n{self.output}"
            assert time.monotonic() < deadline, f"the daemon never became ready:\n{self.output}"
            time.sleep(0.01)
        return self

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        """SIGKILL."""
        if self.process and self.process.poll() is None:
            self.process.kill()
            self.process.wait()

    def stop(self):
        """SIGTERM, and return the exit status."""
        self.signal(signal.SIGTERM)
        return self.process.wait(WAIT_TIMEOUT_S)

    def restart(self):
        """SIGKILL, then start again."""
        self.kill()
        return self.start()

    def client(self, token=TOKEN, **options):
        return Client(self.address, token, **options)

    def cli(self, *arguments, check=True, **options):
        """Run a `perdure` command against this daemon, and return the finished process."""
        options = {"cwd": self.folder, "env": self.env, "stdin": subprocess.DEVNULL, **options}
        done = subprocess.run(
            [*PERDURE, *map(str, arguments)],
            capture_output=True,
            text=True,
            timeout=WAIT_TIMEOUT_S,
            **options,
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    @property
    def output(self):
        """All that it has printed, across restarts."""
        return self._log_path.read_text(errors="replace") if self._log_path.exists() else ""

    def logged(self, event):
        """Its log lines for one event, parsed."""
        return [json.loads(line) for line in self.output.split("\n")[:-1] if f'"event": "{event}"' in line]


def agent_table(model_server, name="default", **keys):
    """An [agents.NAME] table whose model is the scripted server."""
    keys = {"model": "openai:scripted", "base_url": model_server.base_url, **keys}
    return f"[agents.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


async def eventually(condition, timeout_s=WAIT_TIMEOUT_S):
    """Wait until `condition()`, which may be async, gives something true, and return that."""
    async with asyncio.timeout(timeout_s):
        while True:
            value = condition()
            if value := await value if inspect.isawaitable(value) else value:
                return value
            await asyncio.sleep(0.02)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
