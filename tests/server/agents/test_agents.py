"""Building agents from the config, choosing among them, and reloading them."""

import asyncio
import os
import socket
import subprocess
import sys
from unittest import mock

import pytest
import structlog

from perdure.kernel import Middleware, RefusedError, State, tool_call
from perdure.kernel.events import SessionCreated
from perdure.kernel.permissions.judging import judge
from perdure.machine import SetupError
from perdure.server.agents import Agents
from perdure.server.config import load_config
from tests.support.daemon import agent_table, eventually
from tests.support.model_server import Call, Hold, HttpError

SHOP = '''
from perdure.kernel import *

def refund(amount: int) -> str:
    """Pay back."""
    return f"paid {amount}"

def bash(script: str) -> str:
    return script

custom = Agent(fake_provider(["first"]), tools=[refund])
gated = Agent(fake_provider([]), middleware=[permission(policy(deny="refund", ask="read_file"))])
'''
MCP_SERVER = """
import os
from mcp.server import MCPServer

server = MCPServer("probe")

@server.tool()
def who() -> str:
    return f"{os.getpid()} {os.environ['WORD']}"

server.run()
"""


@pytest.fixture
def write(tmp_path):
    """Write perdure.toml, and other files beside it, and read the config."""

    def write(text, files=None):
        for name, content in {"perdure.toml": text, "shop.py": SHOP, **(files or {})}.items():
            path = tmp_path / "conf" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        return load_config(tmp_path / "conf" / "perdure.toml")

    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        yield write


@pytest.fixture
async def load(write, tmp_path):
    loaded = []

    async def load(text, files=None, **options):
        loaded.append(await Agents.load(write(text, files), tmp_path / "data", **options))
        return loaded[-1]

    yield load
    for agents in loaded:
        await agents.aclose()


def session(agent, *, under=(), model=""):
    return State(agent=agent, model=model, created=SessionCreated(agent, under, under))


async def decision(agents, state, tool, **input):
    return (await judge(agents.agent_for(state).policy, tool_call(tool, **input))).decision


async def test_a_table_becomes_an_agent_that_runs(load, model_server):
    outer = Middleware()
    table = agent_table(
        model_server,
        "a",
        system="Be brief.",
        tools=["shop:refund"],
        temperature=0.5,
        api_key="key-1",
        skills="s",
    )
    skill = {"s/SKILL.md": "---\nname: returns\ndescription: How to take goods back\n---\nSmile."}
    agents = await load(table, skill, outermost=[outer])
    model_server.script(Call("refund", {"amount": 5}), "Done.")

    agent = agents.agent_for(session("a"))

    assert (await agent.send("Go")).text == "Done."
    request = model_server.requests[1]
    assert request.system.startswith("Be brief.") and "How to take goods back" in request.system
    assert (request.tool_names, request.tool_results[0].content) == (["refund", "load_skill"], "paid 5")
    assert (request.body["temperature"], request.headers["authorization"]) == (0.5, "Bearer key-1")
    assert (agent.name, agent.middleware[0]) == ("a", outer)
    assert agents.agent_for(session("a")) is agent


async def test_agents_and_models_are_found_by_name_only(load):
    agents = await load(
        "[models.fast]\nmodel = 'vllm:small'\ncontext_window = 9000\n"
        "[agents.support]\nmodel = 'openai:big'\ndescription = 'Helps.'\ntools = 'read_file'\n"
        "second_person = true\n"
        "[agents.triage]\nmodel = 'fast'\ncontext_window = 5000"
    )

    assert (agents.names, agents.default, agents.models) == (
        ("support", "triage"),
        "",
        ("fast", "openai:big"),
    )
    described = await agents.describe(agents.names)
    assert [(a.name, a.description, a.model, len(a.tools), a.context_window) for a in described] == [
        ("support", "Helps.", "openai:big", 1, None),
        ("triage", "", "vllm:small", 0, 5000),
    ]
    assert [agents.needs_second_person(State(agent=it)) for it in ("support", "triage")] == [True, False]
    for refused, words in [
        (lambda: agents.resolve("suport"), "Did you mean 'support'? The agents are: support, triage."),
        (lambda: agents.resolve(""), "name an agent"),
        (lambda: agents.model("openai:dearest"), "The models are: fast, openai:big."),
    ]:
        with pytest.raises(RefusedError) as refusal:
            refused()
        assert refusal.value.code == "not_found" and words in str(refusal.value)


async def test_a_sessions_model_comes_with_its_own_codec(load):
    agents = await load("[models.fast]\nmodel = 'vllm:small'\n[agents.a]\nmodel = 'openai:big'")

    switched = agents.agent_for(session("a", model="fast"))

    assert (switched.model, switched.codec.name) == (agents.model("fast"), "json")
    assert agents.agent_for(session("a", model="fast")) is switched
    assert agents.agent_for(session("a")).codec.name == "native"
    assert agents.resolve("") == "a"


@pytest.mark.parametrize(
    "state", [session("gone"), session("a", model="openai:gone"), session("a", under=("gone",))]
)
async def test_a_session_does_not_run_without_its_agent_model_or_ancestor(load, state):
    agents = await load("[agents.a]")

    with pytest.raises(RefusedError, match="gone', is not configured here") as refusal:
        agents.agent_for(state)
    assert refusal.value.code == "state"


RULE = "tools = ['shop:refund']\n[[agents.a.rules]]\ndecision = 'deny'\n"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "tools = ['shop:refund']\nask = ['refnd']",
            "agents.a.ask: there is no tool 'refnd'. Did you mean 'refund'?",
        ),
        ("tools = ['shop:refund']\nask = ['shop:refund']", "Did you mean 'refund'?"),
        ("tools = ['shop:refund']\nretry_safe = ['refnd']", "agents.a.retry_safe: there is no tool"),
        ("mcpServers.git.command = 'x'\ndeny = ['gti.push']", "there is no tool 'gti.push'"),
        ("mcpServers.git.comand = 'x'", "agents.a.mcp_servers: MCP server 'git': unknown key"),
        ("tools = ['shop:refund']\nask = ['shop:*']", "agents.a.ask: there is no tool 'shop:*'"),
        (RULE + "tool = 'refund'\nwhen.amount.equals = '5'", 'rules[1].when: equals "5" does not fit'),
        (RULE + "tool = 'refnd'", "agents.a.rules[1].tool: there is no tool 'refnd'"),
        (RULE + "tool = 'refund'\nwhen.amuont.gt = 5", "no argument 'amuont'. Did you mean 'amount'?"),
        (RULE + "tool = 'refund'\nwhen.amount.over = 5", "agents.a.rules[1].when: unknown operator 'over'"),
        ("tools = ['read_fiel']", "Did you mean 'read_file'?"),
        ("tools = ['shpo:refund']", "there is no module 'shpo'"),
        ("tools = ['shop:refnd']", "shop.py has no 'refnd'. Did you mean 'refund'?"),
        ("tools = ['shop:custom']", "shop:custom cannot be a tool"),
        ("tools = ['glob', 'other:glob']", "two tools are named 'glob'"),
        ("tools = ['broken:x']", "broken.py, line 2: ModuleNotFoundError: No module named 'not_installed'"),
        ("tools = ['garbled:x']", "(garbled.py, line 1)"),
        ("middleware = ['shop:refund']", "agents.a.middleware: shop:refund is not an instance"),
        ("agent = 'shop:refund'", "agents.a.agent: shop:refund is a function, not an Agent."),
        ("model = 'gpt-5'", "agents.a.model: unknown model 'gpt-5'. Did you mean 'openai:gpt-5'?"),
        ("model = 'fsat'\n[models.fast]\nmodel = 'local'", "Did you mean 'fast'?"),
        ("[models.m]\nmodel = 'local'\nfallback = 'm'", "models.m.fallback: the fallbacks go in a circle"),
        ("model = 'openai:x'\n[providers.opnai]\nmax_concurrent = 1", "Did you mean 'openai'?"),
        ("skills = '.'", "agents.a.skills: there is no SKILL.md"),
    ],
    ids=lambda value: value[-30:],
)
async def test_a_mistake_stops_the_start_in_one_line(load, keys, message):
    files = {"broken.py": "\nimport not_installed", "garbled.py": "def (", "other.py": "def glob(): ..."}
    with pytest.raises(SetupError) as refusal:
        await load(f"[agents.a]\n{keys}", files)

    assert "perdure.toml: " in str(refusal.value)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("decision = 'allow', quorum = 2", "only a rule that asks"),
        ("decision = 'ask', approvers = []", "approvers must name a group"),
        ("decision = 'ask', approvers = 'finance, legal'", "a group's name"),
        ("decision = 'ask', aprovers = 'finance'", "approvers"),
        ("decision = 'ask', escalate = [{ after_s = 60, to = 'board' }]", "before it would escalate"),
    ],
)
async def test_a_faulty_quorum_stops_the_start(load, keys, message):
    table = f"tools = 'read_file'\napproval_deadline_s = 60\nrules = [{{ tool = 'read_file', {keys} }}]"
    with pytest.raises(SetupError, match=message):
        await load(f"[agents.a]\n{table}")


async def test_bash_is_refused_without_a_sandbox_unless_that_is_asked_for(load, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PERDURE_CACHE_DIR", str(tmp_path))

    with pytest.raises(SetupError, match=r'agents\.a: it has bash.*sandbox = "none"'):
        await load("[agents.a]\ntools = ['bash']")
    assert (await load("[agents.a]\ntools = ['bash']\nsandbox = 'none'")).names == ("a",)


async def test_the_sandbox_is_told_to_hide_the_daemons_secrets(load, tmp_path):
    files = {".env": "", "key": "k"}
    agents = await load("[agents.a]\napi_key = { file = 'key' }", files, hidden=[tmp_path / "socket"])

    hidden = set(agents.agent_for(session("a")).sandbox.hidden)

    assert {
        tmp_path / name for name in ("data", "socket", "conf/.env", "conf/key", "conf/perdure.toml")
    } <= hidden


async def test_only_built_in_tools_that_change_things_ask_by_default(load):
    agents = await load(
        "[agents.a]\ntools = ['write_file', 'edit_file', 'shop:bash']\nallow = 'edit_file'\n"
        "retry_safe = '*'\n"
        "[agents.strict]\ntools = ['read_file']\ndefault = 'deny'"
    )

    tools = ("write_file", "edit_file", "bash")
    assert [await decision(agents, session("a"), tool) for tool in tools] == ["ask", "allow", "allow"]
    assert await decision(agents, session("strict"), "read_file") == "deny"
    assert await decision(agents, session("strict"), "read_spilled") == "allow"


async def test_tool_settings_hold_for_one_agent_only(load):
    agents = await load(
        "[agents.a]\ntools = ['shop:refund', 'delete_file']\nretry_safe = 'refund'\n"
        "ask_if_unknown = 'delete_file'\ntool_timeout_s = 7\n"
        "[agents.b]\ntools = ['shop:refund', 'delete_file']"
    )

    def settings(name):
        return [(t.retry_safe, t.ask_if_unknown, t.timeout_s) for t in agents.agent_for(session(name)).tools]

    assert settings("a") == [(True, False, 7), (False, True, 7)]
    assert settings("b") == [(False, False, 600), (False, False, 600)]


async def test_a_subagent_is_bound_by_its_ancestors_rules_but_not_by_their_built_in_defaults(load):
    agents = await load(
        "[agents.root]\nagent = 'shop:gated'\nsubagents = 'middle'\n"
        "[agents.middle]\nsubagents = 'leaf'\n"
        "rules = [{ tool = 'bash', decision = 'deny', when.command.starts_with = 'rm ' }]\n"
        "[agents.free]\nsubagents = 'leaf'\n"
        "[agents.leaf]\ntools = ['shop:refund', 'read_file', 'write_file', 'bash']\nallow = '*'\n"
        "sandbox = 'none'"
    )
    calls = [
        ("refund", {}),
        ("read_file", {}),
        ("write_file", {}),
        *(("bash", {"command": command}) for command in ("ls", "ls; rm x", "$HIDDEN x")),
    ]

    async def decisions(*under):
        return [await decision(agents, session("leaf", under=under), tool, **input) for tool, input in calls]

    assert await decisions("root", "middle") == ["deny", "ask", "allow", "allow", "deny", "ask"]
    assert await decisions() == await decisions("free") == ["allow"] * 6


async def test_a_python_policy_that_names_no_tool_of_its_agent_is_warned_of(load):
    source = "from shop import *\nagent = Agent(custom.model, tools=[refund], policy=compose_policies(%s))"
    rules = "policy(ask='refnud'), policy(allow='refund', deny='mail_*')"
    with structlog.testing.capture_logs() as logged:
        await load("[agents.a]\nagent = 'mine:agent'", {"mine.py": source % rules})
    [warning] = logged
    assert warning["agent"] == "a" and "'refnud'" in warning["problem"] and "refund" in warning["problem"]


async def test_sessions_follow_changes_to_a_python_agent(load):
    agents = await load("[agents.a]\nagent = 'shop:custom'\n[agents.child]\ntools = ['shop:refund']")
    shop, child = sys.modules["shop"], session("child", under=("a",))
    assert agents.agent_for(session("a")) is agents.agent_for(session("a"))
    assert await decision(agents, child, "refund") == "allow"

    shop.custom.model = shop.fake_provider(["second"])
    shop.custom.policy = shop.policy(deny="refund")

    assert (await agents.agent_for(session("a")).send("Hi")).text == "second"
    assert await decision(agents, child, "refund") == "deny"
    shop.custom = None
    with pytest.raises(RefusedError, match="not an Agent"):
        agents.agent_for(child)


async def test_a_provider_limit_is_shared_by_all_agents(load, model_server):
    tables = agent_table(model_server, "a") + agent_table(model_server, "b", model="openai:other")
    agents = await load(tables + "[providers.openai]\nmax_concurrent = 1")
    await agents.model("openai:other").prepare()
    hold = Hold()
    model_server.script(["a", hold], "b")

    first = asyncio.create_task(agents.agent_for(session("a")).send("Hi"))
    await hold.reached()
    second = asyncio.create_task(agents.agent_for(session("b")).send("Hi"))
    await asyncio.wait([second], timeout=0.3)

    assert len(model_server.requests) == 1
    hold.release()
    assert [(await first).text, (await second).text] == ["a", "b"]


async def test_a_named_fallback_answers_while_the_model_is_down(load, model_server):
    spare = f"[models.spare]\nmodel = 'anthropic:spare'\nbase_url = '{model_server.base_url}'\n"
    agents = await load(spare + agent_table(model_server, "a", fallback="spare"))
    model_server.script(HttpError(503), "Here.")

    assert (await agents.agent_for(session("a")).send("Hi")).text == "Here."
    assert [request.model for request in model_server.requests] == ["scripted", "spare"]


async def test_a_reload_reads_modules_again_and_a_bad_one_changes_nothing(load, write):
    table = "[agents.a]\ntools = ['shop:refund']\n"
    agents = await load(table)
    local = agents.model("local")

    await agents.reload(write(table + "[agents.b]", {"shop.py": SHOP.replace("Pay back", "Pay more")}))
    before, module = agents.agent_for(session("a")), sys.modules["shop"]
    with pytest.raises(SetupError):
        await agents.reload(write(table + "[agents.c]\nask = 'nothing'"))

    assert (agents.names, (await agents.describe(["a"]))[0].tools[0].description) == (("a", "b"), "Pay more.")
    assert (agents.agent_for(session("a")), sys.modules["shop"]) == (before, module)
    assert agents.model("local") is local


HOLDING = """
import socket
from sys import stderr
from perdure.kernel import Tool

class Books:
    def close(self):
        raise SystemExit("the year was closed")

class Lookup(Tool):
    name, description, parameters, closed = "lookup", "", {}, False

    async def aclose(self):
        self.closed = True

line, books, lookup = socket.socket(), Books(), Lookup()
socket.lines.append((line, lookup))
"""


async def test_a_reload_closes_what_the_old_modules_held_and_a_bad_one_what_it_made(load, write, monkeypatch):
    monkeypatch.setattr(socket, "lines", [], raising=False)
    table = "[agents.a]\ntools = ['holding:lookup']\n"
    agents = await load(table, {"holding.py": HOLDING})
    with structlog.testing.capture_logs() as logs:
        await agents.reload(write(table))
        with pytest.raises(SetupError):
            await agents.reload(write(table + "ask = 'nothing'"))

        def closed():
            return [(line.fileno() < 0, tool.closed) for line, tool in socket.lines]

        await eventually(lambda: closed() == [(True, True), (False, False), (True, True)])
    assert not logs and not sys.stderr.closed


async def test_a_reload_closes_a_replaced_model_only_after_its_call_has_ended(load, write, model_server):
    agents = await load(agent_table(model_server, "a", api_key="old"))
    old, hold = agents.model("openai:scripted"), Hold()
    old.aclose = mock.AsyncMock(wraps=old.aclose)
    model_server.script(["Half", hold, " and whole."], "New.")
    running = asyncio.create_task(agents.agent_for(session("a")).send("Hi"))
    await hold.reached()

    await agents.reload(write(agent_table(model_server, "a", api_key="new")))
    assert (await agents.agent_for(session("a")).send("Hi")).text == "New."
    assert not old.aclose.called
    hold.release()

    assert (await running).text == "Half and whole."
    assert [request.headers["authorization"] for request in model_server.requests] == [
        "Bearer old",
        "Bearer new",
    ]
    await eventually(lambda: old.aclose.called)


async def test_a_reload_restarts_an_mcp_server_only_if_its_settings_changed(load, write, model_server):
    table = agent_table(model_server, "a", allow="probe.who", retry_safe="probe.*")
    table += f"mcpServers.probe = {{ command = '{sys.executable}', args = ['p.py'], "
    table += "env.WORD.env = 'PROBE_WORD' }\n"
    agents = await load(table, {"p.py": MCP_SERVER, ".env": "PROBE_WORD=one"})

    async def ask_server():
        model_server.script(lambda request: Call(request.tool_names[0]) if not request.turn else "Done.")
        events = [event async for event in agents.agent_for(session("a")).run("Who?")]
        assert [event.retry_safe for event in events if event.type == "tool_call_start"] == [True]
        return model_server.requests[-1].tool_results[0].content.split()

    async def described_tools():
        [info] = await agents.describe(["a"])
        return [tool.name for tool in info.tools]

    assert await eventually(described_tools) == ["probe.who"]
    pid, word = await ask_server()
    await agents.reload(write(table + "max_turns = 9"))
    assert await ask_server() == [pid, word] == [pid, "one"]

    await agents.reload(write(table, {".env": "PROBE_WORD=two"}))
    assert (await ask_server())[1] == "two"
    await eventually(lambda: not os.path.exists(f"/proc/{pid}"))


def test_loading_imports_no_sdk_and_nothing_from_the_folder_unasked(tmp_path):
    (tmp_path / "perdure.toml").write_text(
        "[agents.a]\nmodel = 'openai:x'\nfallback = 'anthropic:y'\nmcpServers.s.command = 'x'\n[agents.b]"
    )
    script = """
import asyncio, pathlib, sys
from perdure.server.agents import Agents
from perdure.server.config import load_config
asyncio.run(Agents.load(load_config(None), pathlib.Path("data").absolute()))
heavy = {"openai", "anthropic", "mcp", "huggingface_hub"}
print(heavy & set(sys.modules), str(pathlib.Path.cwd()) in sys.path)
"""
    done = subprocess.run([sys.executable, "-P", "-c", script], cwd=tmp_path, capture_output=True, text=True)

    assert done.stdout == "set() False\n", done.stderr
