"""A `perdure worker` process with its own way to each daemon, and the faults that befall it."""

import asyncio
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support.daemon import PERDURE, eventually
from tests.support.fault_proxy import FaultProxy

POOL = "vault"
WORKER_FAULTS = {
    "worker SIGKILL": 14,
    "worker SIGSTOP": 14,
    "worker SIGTERM": 8,
    "worker cut off": 14,
    "worker's connections reset": 5,
    "worker's connections silent": 5,
}


class Worker:
    def __init__(self, folder, daemons, token, stack):
        self.folder, self.process = folder, None
        folder.mkdir()
        shutil.copy(Path(__file__).with_name("vault.py"), folder)
        ports = [int(daemon.address.rpartition(":")[2]) for daemon in daemons]
        self._proxies = [stack.enter_context(FaultProxy(port)) for port in ports]
        servers = ",".join(f"127.0.0.1:{proxy.port}" for proxy in self._proxies)
        self._env = daemons[0].env | {"PERDURE_SERVER": servers, "PERDURE_TOKEN": token}
        self._log = folder / "worker.log"
        self._log.touch()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    async def start(self):
        joined = self.output.count("Serving")
        command = [*PERDURE, "worker", "vault", "--pool", POOL, "--name", self.folder.name]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                command, cwd=self.folder, env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        await eventually(
            lambda: self.output.count("Serving") > joined or self.process.poll() is not None, 300
        )

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    async def harm(self, fault, lasts_s, deliver):
        """Return what went wrong beyond the fault, if anything did."""
        if fault == "worker SIGSTOP":
            self.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(lasts_s)
            self.process.send_signal(signal.SIGCONT)
        elif fault == "worker cut off":
            self._each(FaultProxy.partition)
            await asyncio.sleep(lasts_s)
            self._each(FaultProxy.heal, deliver=deliver)
        elif fault == "worker's connections reset":
            self._each(FaultProxy.cut)
        elif fault == "worker's connections silent":  # For good. It has to find its own way out.
            self._each(FaultProxy.silence)
        else:
            self.process.send_signal(getattr(signal, fault.split()[1]))
            await eventually(lambda: self.process.poll() is not None)
            status = self.process.returncode
            await self.start()
            if fault == "worker SIGTERM" and status:
                return f"{self.folder.name} drained with status {status}"
        return None

    def _each(self, change, **options):
        for proxy in self._proxies:
            change(proxy, **options)
