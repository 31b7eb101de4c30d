"""The client, built and installed as docs/typescript.md says, with the tests' programs beside it."""

import asyncio
import fcntl
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from perdure.machine.conda import conda_prefix
from tests.support.daemon import Daemon, agent_table, free_port
from tests.support.model_server import Call, ScriptedModel, by_turn
from tests.support.shop_fixtures import Shop

ROOT = Path(__file__).parents[2]
NODE_MAJOR_MIN = 22


def path_with_node():
    if shutil.which("node") and shutil.which("npm"):
        version = subprocess.run(["node", "--version"], capture_output=True, text=True, check=True).stdout
        if int(version[1:].split(".")[0]) >= NODE_MAJOR_MIN:
            return os.environ["PATH"]
    return f"{asyncio.run(conda_prefix('nodejs 24.*')) / 'bin'}{os.pathsep}{os.environ['PATH']}"


class App:
    """A user's project. It lies inside a copy of the client's folder, to borrow its development tools."""

    def __init__(self, checkout):
        self.package = checkout / "clients/typescript"
        self.folder = self.package / "app"
        self.env = {**os.environ, "PATH": path_with_node()}
        self.processes = []

    def shell(self, command, cwd):
        done = subprocess.run(command, shell=True, cwd=cwd, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    async def start(self, program, daemon, *arguments, **env):
        env = {"PERDURE_SERVER": daemon.address, "PERDURE_TOKEN": daemon.token} | env
        process = await asyncio.create_subprocess_exec(
            *("node", f"out/{program}.js", *arguments),
            cwd=self.folder,
            env=self.env | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            limit=10_000_000,
        )
        self.processes.append(process)
        return process

    async def run(self, program, daemon, *arguments, **env):
        process = await self.start(program, daemon, *arguments, **env)
        printed = (await asyncio.wait_for(process.communicate(), 100))[0].decode()
        assert process.returncode == 0, printed
        return printed


@pytest.fixture(scope="session")
def _built_app(tmp_path_factory, worker_id):
    """Built once for all of pytest's processes."""
    own = tmp_path_factory.getbasetemp()
    checkout = (own if worker_id == "master" else own.parent) / "typescript"
    with checkout.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (checkout / "built").exists():
            shutil.rmtree(checkout, ignore_errors=True)
            build(checkout)
            (checkout / "built").touch()
    return App(checkout)


def build(checkout):
    """Fails unless the client, the programs and the docs' examples all pass `tsc` in strict mode."""
    built = shutil.ignore_patterns("node_modules", "dist", "gen", "*.tgz", "__pycache__")
    for part in ("proto", "clients/typescript"):
        shutil.copytree(ROOT / part, checkout / part, ignore=built)
    app = App(checkout)
    app.shell("npm ci --prefer-offline --no-audit && npm pack", app.package)

    shutil.copytree(Path(__file__).with_name("programs"), app.folder)
    for page in ("ag-ui", "typescript"):
        [example] = re.findall(r"^```ts\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.M | re.S)
        (app.folder / f"docs-{page}.ts").write_text(example)
    config = {"extends": "../tsconfig.json", "compilerOptions": {"rootDir": ".", "outDir": "out"}}
    (app.folder / "tsconfig.json").write_text(json.dumps(config | {"include": ["*.ts"]}))
    (app.folder / "package.json").write_text('{"type": "module"}')
    app.shell("npm install --prefer-offline --no-audit ../*.tgz && ../node_modules/.bin/tsc", app.folder)


@pytest.fixture
async def app(_built_app):
    yield _built_app
    while _built_app.processes:
        if (process := _built_app.processes.pop()).returncode is None:
            process.kill()
            await process.wait()


@pytest.fixture(scope="session")
def web_shop(postgres, tmp_path_factory):
    """A shop whose daemon serves the web too, and has the docs' agent `support`."""
    folder = tmp_path_factory.mktemp("web_shop")
    with ScriptedModel() as model, ScriptedModel() as support:
        support.always(by_turn(Call("refund", {"amount": 40, "order": 7}), "Order 7 is refunded."))
        shop, web = Shop(folder, model), f"127.0.0.1:{free_port()}"
        config = shop.config() + agent_table(support, "support", tools=["shop_tools:refund"], ask=["refund"])
        options = shop.daemon_options(heartbeat_s=0.3)
        shop.daemon = Daemon(folder / "daemon", postgres.create_database(), config, web=web, **options)
        shop.url = f"http://{web}"
        try:
            shop.daemon.start()
            yield shop
        finally:
            shop.daemon.kill()
        assert "Traceback" not in shop.daemon.output
