"""A daemon whose config and `.env` lie inside an agent's workspace, and whose database PG* variables name."""

import asyncio
import signal
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import grpc
import pytest

from perdure.kernel import RefusedError
from tests.server.access.rpcs import call, request_for
from tests.support.daemon import TOKEN, Daemon, agent_table, eventually
from tests.support.model_server import Call, HttpError, Reply, ScriptedModel, StreamError
from tests.support.shop_fixtures import of_type

KEY = "plain-words-that-no-pattern-knows"
FILE_TOOLS = ["read_file", "write_file", "delete_file", "grep", "glob"]


def agents(model, system="Be brief."):
    tools = {"tools": FILE_TOOLS, "allow": "*"}
    return "".join(
        [
            agent_table(model, "default", system=system, retries=0),
            agent_table(model, "shared", workspace=".", **tools),
            agent_table(model, "copied", workspace_template=".", **tools),
            agent_table(model, "lead", subagents=["shared"]),
            agent_table(model, "private", tenants=["acme"]),
        ]
    )


@pytest.fixture(scope="module")
def project(postgres, tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("one"), postgres.create_database(migrated=True)
    place = dict(parse_qsl(urlsplit(url).query))
    env = {"PGHOST": place["host"], "PGPORT": place["port"], "PGDATABASE": urlsplit(url).path[1:]}
    files = {".env": f"\ufeffOPENAI_API_KEY={KEY}\r\nPGUSER=postgres\r\n", "notes.txt": "API notes"}
    with ScriptedModel() as model:
        options = {"files": files, "env": env, "server": {"log_level": "debug"}}
        daemon = Daemon(folder / "project", "postgres://", agents(model), **options)
        daemon.arguments[daemon.arguments.index("--data-dir") + 1] = str(folder / "data")
        try:
            yield SimpleNamespace(daemon=daemon.start(), model=model, url=url)
        finally:
            daemon.kill()
    assert "Traceback" not in daemon.output


@pytest.fixture
async def admin(project):
    async with project.daemon.client() as client:
        yield client


def assert_no_secret_was_kept(project, postgres):
    stored = b"".join(row[0] for row in postgres.query("select body from perdure.events", url=project.url))
    assert stored and not any(secret.encode() in stored for secret in (KEY, TOKEN))
    assert not any(secret in project.daemon.output for secret in (KEY, TOKEN))


async def reload(daemon, config, expected="reloaded"):
    before = len(daemon.logged(expected))
    daemon.configure(config)
    daemon.signal(signal.SIGHUP)
    return (await eventually(lambda: daemon.logged(expected)[before:]))[0]


async def test_a_key_that_the_model_server_echoes_goes_no_further(project, admin, postgres):
    echo = f"Incorrect API key provided: {KEY}"
    for failure in (
        HttpError(401, echo),
        HttpError(502, body=f"<html>{'x' * 365}{KEY}</html>"),  # Where a long message is cut.
        Reply("Hel", StreamError(message=echo)),
    ):
        project.model.always(failure)
        session = await admin.create_session()
        await admin.send("Hello.", session=session)
        with pytest.raises(RefusedError) as refusal:
            await admin.complete("Hello.")

        (error,) = of_type(await admin.log(session), "error")
        assert "[key]" in error.message and "[key]" in str(refusal.value)
    assert project.model.requests[-1].headers["authorization"] == f"Bearer {KEY}"
    assert_no_secret_was_kept(project, postgres)


async def test_the_config_and_its_secrets_are_closed_to_file_tools_and_stay_out_of_the_log(
    project, admin, postgres
):
    async def results(agent, *calls):
        project.model.script(list(calls), "Done.")
        await admin.send("Look around.", agent=agent)
        return [result.content for result in project.model.requests[-1].tool_results]

    (project.daemon.folder / "link").symlink_to(".env")
    *closed, found, listed, wrote = await results(
        "shared",
        *(Call("read_file", {"path": path}) for path in (".env", "./x/../.env", "link", "perdure.toml")),
        Call("write_file", {"path": ".env", "content": ""}),
        Call("delete_file", {"path": "perdure.toml"}),
        Call("grep", {"pattern": "API"}),
        Call("glob", {"pattern": "*"}),
        Call("write_file", {"path": "new.txt", "content": "This makes it record the folder."}),
    )
    assert all("closed to tools" in result for result in closed), closed
    assert "notes.txt:1:API notes" in found and "OPENAI_API_KEY" not in found and "Wrote" in wrote
    assert "notes.txt" in listed and ".env" not in listed

    secret, notes = await results("copied", *(Call("read_file", {"path": p}) for p in (".env", "notes.txt")))
    assert "No such file" in secret and "API notes" in notes
    assert_no_secret_was_kept(project, postgres)


async def test_an_agent_with_a_shared_folder_or_named_tenants_is_closed_to_the_others(project, admin):
    async with project.daemon.client(
        (await admin.create_token("a", ["admin"], tenant="acme")).secret
    ) as acme:
        assert [agent.name for agent in await acme.agents()] == ["default", "copied", "private"]
        own = await acme.create_session(agent="private")
        for agent in ("shared", "lead"):
            for attempt in (
                acme.create_session(agent=agent),
                acme.start("Hello.", agent=agent),
                acme.start_task(None, "read_file", {"path": "notes.txt"}, agent=agent),
                acme.start_recorded({"steps": []}, agent=agent),
                acme.reconfigure(own, agent=agent),
            ):
                with pytest.raises(RefusedError, match="is not open to tenant 'acme'"):
                    await attempt
        assert [session.id for session in await acme.sessions()] == [own]
    with pytest.raises(RefusedError, match="is not open to tenant 'default'"):
        await admin.create_session(agent="private")


async def test_sighup_reloads_the_agents_and_a_bad_file_keeps_the_old_ones(project, admin):
    daemon, model = project.daemon, project.model.always("Hello.")
    session = await admin.create_session()

    async def system_prompt():
        await admin.send("Hello.", session=session)
        return model.requests[-1].system

    assert await system_prompt() == "Be brief."
    await reload(daemon, agents(model, "Sé breve."))
    assert await system_prompt() == "Sé breve."

    (daemon.folder / "quitter.py").write_text("raise SystemExit(3)")
    for mistake, words in [
        ("[agents.new\n", "not valid TOML"),
        ("[agents.new]\nsytem = ''", "Did you mean 'system'?"),
        ("[agents.new]\ntools = 'quitter:tool'", "SystemExit"),
        (f"[agents.new]\nsubagent_files = '{'x' * 300}'", "File name too long"),
    ]:
        kept = "the config was not reloaded, and the old agents stay"
        assert words in (await reload(daemon, agents(model, "Never.") + mistake, kept))["problem"]
        assert await system_prompt() == "Sé breve."
    await reload(daemon, agents(model))


async def test_each_token_has_its_own_limit_of_streams_and_of_requests(project, admin):
    daemon = project.daemon
    greedy, other = [(await admin.create_token(name, ["run"])).secret for name in ("greedy", "other")]
    async with grpc.aio.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:

        def rpc(name, token, **values):
            return call(channel, name, request_for(name, **values), token)

        await reload(daemon, agents(project.model) + "[limits]\nstreams_per_token = 2")
        async with daemon.client(greedy) as client:
            streams = [client.watch_approvals() for _ in range(2)]
            await asyncio.gather(*map(anext, streams))
            third = await rpc("Run", greedy, session="third", text="Hello.")
            assert third.code == "RESOURCE_EXHAUSTED" and "streams_per_token" in third.text
            assert (await rpc("GetSession", greedy, session="third")).code == "NOT_FOUND"
            assert (await rpc("WatchApprovals", other)).code == "OK"
            await streams[0].aclose()

            async def has_room():
                return (await rpc("WatchApprovals", greedy)).code == "OK"

            await eventually(has_room)
            await streams[1].aclose()

        await reload(daemon, agents(project.model) + "[limits]\nrequests_per_s = 1")
        burst = await asyncio.gather(*(rpc("CreateSession", greedy, session=f"burst{n}") for n in range(30)))
        refused = [outcome for outcome in burst if outcome.code != "OK"]
        assert 0 < len(refused) < 30 and (await rpc("WhoAmI", other)).code == "OK"
        assert all(it.code == "RESOURCE_EXHAUSTED" and "requests_per_s" in it.text for it in refused)

    await reload(daemon, agents(project.model))
    assert len(await admin.sessions(search="burst")) == 30 - len(refused)
