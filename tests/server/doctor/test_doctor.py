"""`perdure doctor` passes a healthy installation, and each check fails when its subject is broken."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from perdure.kernel import events as e
from perdure.machine import SetupError
from perdure.migrations import REVISION
from perdure.server.doctor import examine
from perdure.server.migrate import migrate_database
from perdure.storage import PostgresCheckpointer
from perdure.storage.queries.listings import get_session
from perdure.storage.queries.tokens import Token, add_token
from tests.server.executors.test_client_tools import declare_and_leave, locate
from tests.support.daemon import PERDURE, Daemon, agent_table, free_port
from tests.support.model_server import Call, HttpError
from tests.support.shop_fixtures import pending
from tests.support.shop_waits_fixtures import waiting
from tests.support.worker_fixtures import serving

KEY = "hunter2-hunter2"


@pytest.fixture
def doctor(tmp_path, model_server):
    """Examine a config, and return each check's findings as `status: message`."""
    model_server.pages["/v1/models"] = {"data": [{"id": "scripted"}]}

    async def run(config=None, **options):
        (tmp_path / "perdure.toml").write_text(config or agent_table(model_server))
        found = {}
        async for it in examine(tmp_path / "perdure.toml", **{"data_dir": tmp_path / "data", **options}):
            found[it.check] = f"{found.get(it.check, '')}\n{it.status}: {it.message}".lstrip()
        return found

    return run


def faults(found):
    return {check for check, lines in found.items() if "fault: " in lines}


async def test_it_checks_a_running_daemons_own_postgres_and_says_when_that_is_down(
    open_dir, model_server, doctor
):
    daemon = Daemon(open_dir, None, agent_table(model_server))
    assert "has no database yet" in (await doctor(data_dir=daemon.data_dir))["database"]
    try:
        async with daemon.start().client() as client:
            await client.create_session(session="s")
        printed = daemon.cli("doctor", "--data-dir", daemon.data_dir, "--json").stdout
        assert daemon.stop() == 0
    finally:
        daemon.kill()

    found = {line["check"]: line for line in map(json.loads, printed.splitlines())}
    healthy = ("config", "models", "database", "schema", "daemons", "logs", "projections")
    assert [found[check]["status"] for check in healthy] == ["ok"] * len(healthy)
    assert daemon.address in found["daemons"]["message"] and "1 session" in found["logs"]["message"]
    assert model_server.requests == []
    assert "Start `perdure serve`" in (await doctor(data_dir=daemon.data_dir))["database"]


def test_a_fault_is_one_line_and_fails_the_command(tmp_path):
    (tmp_path / "perdure.toml").write_text("[agents.a]\nsytem = 'Hello'")
    done = subprocess.run([*PERDURE, "doctor"], cwd=tmp_path, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (1, "")
    (line,) = done.stdout.splitlines()
    assert line.split()[:2] == ["fault", "config"] and "Did you mean 'system'?" in line


async def test_the_database_and_its_schema(doctor, postgres, empty_url):
    def sql(statement):
        postgres.query(statement, url=empty_url)

    found = await doctor(database=f"postgresql://me:{KEY}@127.0.0.1:{free_port()}/x")
    assert faults(found) == {"database"} and "refused" in found["database"] and KEY not in str(found)

    found = await doctor(database=empty_url)
    assert faults(found) == {"schema"} and "no perdure schema" in found["schema"]
    assert "fsync off" in found["database"]

    for _ in range(2):
        assert (await migrate_database(None, empty_url)).endswith(f"has schema {REVISION}.")
    found = await doctor(database=empty_url)
    assert not faults(found) and found["notifications"].startswith("ok") and "No daemon" in found["daemons"]

    sql("alter table perdure.events disable trigger append_only")
    assert "fault: The log can be altered" in (await doctor(database=empty_url))["schema"]
    sql("update perdure.alembic_version set version_num = '9999'")
    assert "from a newer perdure" in (await doctor(database=empty_url))["schema"]
    read_only = f"{empty_url}&default_transaction_read_only=on"
    assert "is read-only" in (await doctor(database=read_only))["database"]


async def test_migrate_finds_its_database_or_says_how_to_name_one(tmp_path, empty_url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match="--database or PERDURE_DATABASE_URL"):
        await migrate_database(None, None)
    (tmp_path / "perdure.toml").write_text(f"[server]\ndatabase = '{empty_url}'")
    assert REVISION in await migrate_database(None, None)

    (tmp_path / "perdure.toml").write_text("[models.a]\nmodel = 'openai:x'\napi_key.env = 'NOT_IN_THE_JOB'")
    monkeypatch.setenv("PERDURE_DATABASE_URL", empty_url)
    done = subprocess.run([*PERDURE, "migrate"], capture_output=True, text=True)
    assert done.returncode == 0 and f"has schema {REVISION}" in done.stdout, done.stderr


async def test_notifications_that_are_not_heard(
    doctor, postgres, storage_database, database_url, model_server, monkeypatch
):
    monkeypatch.setattr("perdure.storage.replicas.notifier.PING_TIMEOUT_S", 0.1)
    elsewhere = f"{agent_table(model_server)}[server]\nlisten_database = '{postgres.url()}'\n"

    assert faults(await doctor(elsewhere, database=database_url)) == {"notifications"}
    assert not faults(await doctor(f"{elsewhere}notifications = false", database=database_url))


async def test_logs_that_do_not_fold_and_projections_that_differ(
    doctor, storage_database, storage_sql, database_url
):
    log = PostgresCheckpointer(storage_database, "acme")
    await log.append("good", [e.SessionCreated("support"), e.RunStart(1)])
    await storage_sql.execute("update perdure.sessions set runs = 7, problem = 'its agent has gone'")
    found = await doctor(database=database_url)
    assert faults(found) == {"projections"} and "acme/good: runs" in found["projections"]
    assert "its agent has gone" in found["sessions"]

    assert "ok: Rebuilt" in (await doctor(database=database_url, rebuild=True))["projections"]
    assert (await get_session(storage_database, "acme", "good")).runs == 1
    assert not faults(await doctor(database=database_url))

    await log.append("bad", [e.SessionCreated("support"), e.TurnStart(1)])
    await log.append("newer", [e.SessionCreated("support"), e.UnknownEvent(body=b"\xfa\x3e\x00")])
    found = await doctor(database=database_url, rebuild=True)
    assert faults(found) == {"logs"} and "acme/bad: event 2 does not fold" in found["logs"]
    assert "acme/newer: event 2 was written by a newer perdure" in found["logs"]


async def test_a_sandbox_that_cannot_start(doctor, model_server, tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'No permissions to create a namespace'; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    found = await doctor(agent_table(model_server, tools=["bash"]))
    assert found["sandbox"].startswith("fault: The sandbox cannot start (No permissions")
    assert (await doctor())["sandbox"].startswith("warning: An agent with bash could not start")
    found = await doctor(agent_table(model_server, tools=["bash"], sandbox="none"))
    assert not faults(found) and "all the daemon's rights" in found["sandbox"]


async def test_models_are_reached_without_a_call_or_a_download(doctor, model_server, tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "own.gguf").write_bytes(b"GGUF")
    served, root = model_server.base_url, model_server.base_url.removesuffix("/v1")
    model_server.pages["/locked/models"] = HttpError(401, f"{KEY} is no key of ours")
    models = {
        "openai:scripted": (served, "ok", "answers."),
        "openai:typo": (served, "warning", "does not list that model"),
        "openai:bare": (f"{root}/bare", "warning", "gives no list of models"),
        "openai:locked": (f"{root}/locked", "fault", "Check the key in api_key"),
        "ollama:down": (f"http://127.0.0.1:{free_port()}", "fault", "Start it with `ollama serve`"),
        "local": (None, "warning", "Its first call downloads it"),
        f"local:{tmp_path}/own.gguf": (None, "ok", "has its weights"),
    }
    config = "".join(
        f"[models.m{number}]\nmodel = '{model}'\n"
        + (f"base_url = '{url}'\napi_key = '{KEY}'\n" if url else "")
        for number, (model, (url, _, _)) in enumerate(models.items())
    )
    config += "[agents.a]\nmodel = 'm0'\nfallback = 'local:/no/such.gguf'\n"

    lines = (await doctor(config))["models"].splitlines()
    for model, (_, status, words) in models.items():
        assert any(line.startswith(f"{status}: {model} ") and words in line for line in lines), model
    assert any(line.startswith("fault: ") and "no file /no/such.gguf" in line for line in lines)
    assert KEY not in str(lines) and not model_server.requests and not (tmp_path / "cache").exists()


TILL = """
from perdure.kernel import ToolContext, define_tool

@define_tool(version={version})
def refund(amount: int) -> str: ...

def ship(to: {to}) -> str: ...
def lookup() -> str: ...
def wipe() -> str: ...
def close() -> str: ...

@define_tool(retry_safe=True, version={version})
async def book(ctx: ToolContext) -> str:
    return await ctx.ask("When?")
"""


@pytest.mark.system
async def test_it_lists_the_waiting_sessions_that_a_new_config_would_ask_again_or_break(
    doctor, tmp_path, model_server, start_daemon, database_url
):
    def config(*tools, **rules):
        return agent_table(model_server, tools=[f"till:{tool}" for tool in tools], **rules)

    calls = {
        "refund": {"amount": 5},
        "ship": {"to": "Oslo"},
        "lookup": {},
        "wipe": {},
        "close": {},
        "book": {},
    }
    old = config(*calls, ask=list(calls)[:-1]) + agent_table(model_server, "spare", tools=["till:book"])
    daemon = start_daemon(old, files={"till.py": TILL.format(version=1, to="str")})
    async with daemon.client() as client:
        for name, tool, agent in [*((tool, tool, "default") for tool in calls), ("spare", "book", "spare")]:
            model_server.script(Call(tool, calls[tool]))
            await client.start("Go.", session=name, agent=agent)
            await pending(client, name)

    (tmp_path / "till.py").write_text(TILL.format(version=1, to="str"))
    assert (await doctor(old, database=database_url))["waiting"].endswith("any of 7 open sessions.")

    (tmp_path / "till.py").write_text(TILL.format(version=2, to="int"))
    new = config("refund", "ship", "lookup", "wipe", "book", ask=["refund", "lookup"], deny=["wipe"])
    lines = (await doctor(new, database=database_url))["waiting"].splitlines()
    expected = [
        "warning: default/refund would be asked again, because refund has changed.",
        "fault: default/ship would break: Invalid arguments for ship: to:",
        "warning: default/wipe would have its call of wipe denied.",
        "fault: default/close would break: it waits on close, and there is no such tool.",
        "warning: default/book may be asked again, because book has changed",
        "warning: default/spare would be stuck, unless another replica can run it: this session's agent",
    ]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


@pytest.mark.system
async def test_it_knows_the_tools_of_workers_and_frontends(doctor, model_server, start_daemon, database_url):
    def charge(amount: int) -> str: ...

    config = agent_table(model_server, tools=["billing/*"], client_tools=True, ask=["charge"])
    daemon = start_daemon(config)
    async with daemon.client() as client:
        token = (await client.create_token("billing", "work", pool="billing")).secret
        async with serving(SimpleNamespace(daemon=daemon, token=token), charge):
            model_server.script(Call("charge", {"amount": 5}))
            await client.start("Go.", session="worker")
            await pending(client, "worker")
        model_server.script(Call("locate"))
        await declare_and_leave(SimpleNamespace(client=client), "frontend", locate)

    assert (await doctor(config, database=database_url))["waiting"].endswith("any of 2 open sessions.")
    found = (await doctor(agent_table(model_server), database=database_url))["waiting"]
    assert found.count("there is no such tool") == 2


ORDERS = """
from perdure.kernel import ToolContext, define_tool


@define_tool({options})
async def order(ctx: ToolContext) -> str:
    await ctx.step("charge", int)
    await ctx.sleep("cool-off", 86_400)
"""


@pytest.mark.system
async def test_it_says_what_a_changed_tool_would_do_to_a_call_that_sleeps(
    doctor, tmp_path, model_server, start_daemon, database_url
):
    config = agent_table(model_server.script(Call("order", {})), tools=["orders:order"])
    daemon = start_daemon(config, files={"orders.py": ORDERS.format(options="resumable=True")})
    async with daemon.client() as client:
        await client.start("Go.", session="mug")
        await waiting(client, "mug", "sleep")

    for options, finding in [
        ("resumable=True", "ok: "),
        ("resumable=True, version=2", "warning: default/mug would wait for a person at each new step"),
        ("resumable=False", "fault: default/mug would break: its call has taken steps"),
    ]:
        (tmp_path / "orders.py").write_text(ORDERS.format(options=options))
        assert (await doctor(config, database=database_url))["waiting"].startswith(finding)


async def test_it_warns_of_a_quorum_that_too_few_people_can_meet(
    doctor, model_server, storage_database, database_url
):
    config = agent_table(model_server, tools=["read_file"])
    config += 'rules = [{ tool = "read_file", decision = "ask", approvers = "finance", quorum = 2 }]'

    async def finding(name, role="approve", expires_at=None):
        await add_token(
            storage_database, Token(name, "default", (role,), 0, ("finance",), expires_at), name.encode()
        )
        return (await doctor(config, database=database_url))["approvers"]

    for token in (("ann",), ("ANN",), ("viewer", "view"), ("gone", "approve", 1.0)):
        assert "lacks approvers: 1 more from finance" in await finding(*token)
    assert (await finding("bo")).startswith("ok: ")
