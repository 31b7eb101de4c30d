"""One daemon whose agents take tools from workers and frontends, and workers to serve them."""

import asyncio
import contextlib
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import PERDURE, Daemon, agent_table
from tests.support.model_server import ScriptedModel
from tests.support.shop_fixtures import Shop

LAYERS = """
from perdure.kernel import Middleware, ToolOutput

class Shout(Middleware):
    async def wrap_tool_call(self, ctx, next):
        output = await next(ctx)
        output = await next(ctx) if output.status == "failed" else output
        return ToolOutput(output.content.upper(), output.status)

shout = Shout()
"""


class Yard(Shop):
    """Each test has a tenant of its own, and so pools of its own."""

    def config(self):
        cap = '[[agents.default.rules]]\ntool = "charge"\ndecision = "deny"\nwhen.amount = { gt = 1000 }\n'
        tools = ["billing/*", "ask_user"]
        return "\n".join(
            [
                agent_table(self.model, "default", tools=tools, client_tools=True, ask=["refund"]),
                cap,
                agent_table(self.model, "serial", tools=tools, max_parallel_tools=1),
                agent_table(self.model, "layered", tools=tools, middleware=["layers:shout"]),
                agent_table(self.model, "narrow", tools=["billing/bal*"], deny=["blance"]),
            ]
        )

    def daemon_options(self, **server):
        return {"files": {"layers.py": LAYERS}, "server": server}


@pytest.fixture(scope="session")
def _shared_yard(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("yard")
    with ScriptedModel() as model:
        yard = Yard(folder, model)
        yard.database_url = postgres.create_database()
        yard.daemon = Daemon(
            folder / "daemon", yard.database_url, yard.config(), **yard.daemon_options(lease_ttl_s=3)
        )
        yield yard
        yard.daemon.kill()


@pytest.fixture
async def yard(_shared_yard):
    """`yard.client` is an admin of a new tenant, and `yard.token` serves its pool billing."""
    yard, daemon = _shared_yard, _shared_yard.daemon
    if daemon.process is None or daemon.process.poll() is not None:
        daemon.start()
    printed, yard.tenant = len(daemon.output), f"t{secrets.token_hex(4)}"
    async with daemon.client() as owner:
        admin = await owner.create_token("boss", "admin", tenant=yard.tenant)
        yard.token = (await owner.create_token("billing", "work", pool="billing", tenant=yard.tenant)).secret
    async with daemon.client(admin.secret) as yard.client:
        yard.admin_token = admin.secret
        yield yard
    print(news := daemon.output[printed:])
    assert "Traceback" not in news


@contextlib.asynccontextmanager
async def serving(yard, *tools, **options):
    """A worker in this process."""
    async with yard.daemon.client(yard.token) as client:
        worker = client.worker(tools, pool="billing", **options)
        running = asyncio.create_task(worker.run())
        joined = asyncio.create_task(worker.joined.wait())
        await asyncio.wait([running, joined], return_when=asyncio.FIRST_COMPLETED)
        try:
            if running.done():
                running.result()
            yield worker
        finally:
            joined.cancel()
            running.cancel()
            await asyncio.wait([running])


@pytest.fixture
def start_worker(yard, tmp_path):
    """Call it for a `perdure worker` process that serves `billing_tools`, once that has joined."""
    processes = []
    shutil.copy(Path(__file__).with_name("billing_tools.py"), tmp_path)

    async def start(*arguments, server=yard.daemon.address):
        env = yard.daemon.env | {
            "PERDURE_SERVER": server,
            "PERDURE_TOKEN": yard.token,
            "SHOP_FOLDER": str(yard.folder),
        }
        command = [*PERDURE, "worker", "billing_tools", "--pool", "billing", *arguments]
        processes.append(
            process := subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True)
        )
        process.greeting = await asyncio.to_thread(process.stderr.readline)
        assert process.greeting.startswith("Serving"), process.greeting
        return process

    yield start
    for process in processes:
        process.kill()
        print(said := process.communicate()[1])
        assert "Traceback" not in said
