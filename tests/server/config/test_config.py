"""Reading perdure.toml and .env."""

import codecs
import os
import subprocess
import sys
from unittest import mock

import pytest

from perdure.machine import SetupError
from perdure.server.config import load_config

SAMPLE = '''[server]
listen = "[::1]:9000"

[agents."café"]
model = "openai:gpt-5"
api_key = { env = "SHOP_KEY" }
system = """
Sois brève.
日本語も。"""
'''


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def load(tmp_path):
    def load(text, **files):
        (tmp_path / "conf").mkdir(exist_ok=True)
        for name, content in {"perdure.toml": text, **files}.items():
            path = tmp_path / "conf" / name.replace("dotenv", ".env")
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(tmp_path / "conf" / "perdure.toml")

    return load


def test_without_a_file_there_is_one_local_agent_and_no_dotenv_is_read(tmp_path):
    (tmp_path / ".env").write_text("SHOP_KEY=x")
    config = load_config(None)

    assert config.path is None
    assert {name: (agent.model, agent.tools) for name, agent in config.agents.items()} == {
        "default": ("local", ["read_file", "write_file"])
    }
    assert "SHOP_KEY" not in os.environ


def test_the_file_in_the_current_folder_is_found(tmp_path):
    (tmp_path / "perdure.toml").write_text("[server]\nweb = 'off'")
    config = load_config(None)

    assert (config.path, config.server.web) == (tmp_path / "perdure.toml", "off")
    assert list(config.agents) == ["default"]


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(SetupError, match=r"Cannot read .*other\.toml: No such file"):
        load_config(tmp_path / "other.toml")


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_files_read_the_same_however_they_were_saved(load, mark, encoding, line_end):
    def saved(text):
        return mark + text.replace("\n", line_end).encode(encoding)

    config = load(saved(SAMPLE), dotenv=saved("SHOP_KEY=clé\nOTHER=1\n"))

    agent = config.agents["café"]
    assert (agent.system, agent.api_key.get_secret_value()) == ("Sois brève.\n日本語も。", "clé")
    assert config.server.listen == "[::1]:9000"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[agents.a]\nmodle = 'local'", "agents.a.modle: unknown key. Did you mean 'model'?"),
        ("[agent.a]", "agent: unknown key. Did you mean 'agents'?"),
        ("[server]\nLISTEN = 'a:1'", "server.LISTEN: unknown key. Did you mean 'listen'?"),
        ("listen = 'a:1'", "listen: unknown key. It belongs under [server]."),
        ("model = 'local'", "model: unknown key. It belongs under [agents.NAME]."),
        ("[agents]\nmodel = 'local'", "agents.model: must be a table, such as [agents.NAME]."),
        (
            "[agents.a.sandbox]\nnetwrk = true",
            "agents.a.sandbox.netwrk: unknown key. Did you mean 'network'?",
        ),
        (
            "[[agents.a.rules]]\ntool = 'x'\ndecison = 'ask'",
            "rules[1].decison: unknown key. Did you mean 'decision'?",
        ),
        ("[[agents.a.rules]]\ntool = 'x'", "agents.a.rules[1].decision: this key is required."),
        ("[agents.a]\ncodec = 'jsno'", "must be 'native', 'json' or 'react'. Did you mean 'json'?"),
        ("[agents.a]\nsandbox = 'bublewrap'", "Did you mean 'bubblewrap'?"),
        ("[agents.a]\nsandbox = { kind = 'none', network = false }", "network has no effect"),
        ("[agents.a]\nmax_turns = '5'", "agents.a.max_turns: must be a whole number, without quotes."),
        ("[agents.a]\nmax_turns = 0", "agents.a.max_turns: must be greater than 0."),
        ("[agents.a]\nmax_cost_usd = nan", "agents.a.max_cost_usd: must be a finite number."),
        ("[agents.a]\nsecond_person = 'no'", "must be true or false"),
        ("[agents.a]\ntools = ['shop.py:refund']", 'agents.a.tools[1]: must be "module:attribute"'),
        ("[agents.a]\nagent = 'm:a'\nask = ['x']", "agents.a: ask cannot stand beside agent."),
        ("[agents.a]\nsubagents = ['helpr']\n[agents.helper]", "no agent 'helpr'. Did you mean 'helper'?"),
        ("[agents.a]\nworkspace = '../cnof'", "Did you mean 'conf'?"),
        ("[agents.a]\nworkspace = '.'\nworkspace_template = '.'", "not both"),
        ("[agents.'']", 'agents."": a name has 1 to 128'),
        (
            "[agents.a]\napi_key = { env = 'NO_SUCH_KEY' }",
            "agents.a.api_key: the variable NO_SUCH_KEY is not set",
        ),
        ("[agents.a]\napi_key = { file = 'nope' }", "agents.a.api_key: there is no file"),
        ("[server]\nlisten = '7437'", "server.listen: must be HOST:PORT"),
        ("[server]\nweb = 'localhost:99999'", 'or "off"'),
        ("[server]\ntls_cert = 'perdure.toml'", "server: TLS needs both tls_cert and tls_key."),
        ("[webhook]\nurl = 'example.org'\nsecret = 's'", "webhook.url: must be an http or https URL."),
        ("[webhook]\nurl = 'http://127.0.0.1:1'\nsecret = 'short'", "webhook.secret: must be base64"),
        ("[webhook]\nurl = 'http://127.0.0.1:1'\nsecret = 'whsec_'", "webhook.secret: must be base64"),
        ("[agents.a]\nmodel = local", "(at line 2, column 9). Text goes in quotes."),
        ("[agents.a]\nmodel = “local”", "curly quotes"),
        ('[server]\ndata_dir = "C:\\data"', "'single quotes'"),
        ("[agents.a]\nsystem = 'é'".encode("cp1252"), "line 2 is not UTF-8. Save the file as UTF-8."),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_one_line_with_the_file_the_key_and_the_remedy(load, text, message):
    with pytest.raises(SetupError) as refusal:
        load(text)

    assert "perdure.toml" in str(refusal.value)
    assert message in str(refusal.value)


def test_a_link_that_leads_to_itself_is_a_missing_file(load, tmp_path):
    (tmp_path / "loop").symlink_to("loop")

    with pytest.raises(SetupError, match="system_file: there is no file"):
        load("[agents.a]\nsystem_file = '../loop'")


def test_paths_are_relative_to_the_file_and_secret_files_are_listed(load, tmp_path):
    folder = tmp_path / "conf"
    config = load(
        "[server]\ndata_dir = 'data'\ndatabase = { file = 'url' }",
        url="\ufeffpostgres://u:pw@h/d\r\n",
        dotenv="",
    )

    assert config.server.data_dir == folder / "data"
    assert config.server.database.get_secret_value() == "postgres://u:pw@h/d"
    assert set(config.secret_files) == {folder / "perdure.toml", folder / ".env", folder / "url"}


@pytest.mark.parametrize(
    ("text", "dotenv"),
    [
        ("[agents.a]\napi_kye = 'sk-hunter2'", ""),
        ("[agents.a]\napi_key = ['sk-hunter2']", ""),
        ("[agents.a]\napi_key = { env = 'sk-hunter2' }", ""),
        ("[agents.a]\napi_key = 'sk-hunter2", ""),
        ("[agents.a]\nbase_url = 'ftp://u:sk-hunter2@h'", ""),
        ("", "KEY sk-hunter2"),
        ("", "sk-hunter2"),
    ],
)
def test_a_mistake_never_quotes_what_may_be_a_secret(load, text, dotenv):
    with pytest.raises(SetupError) as refusal:
        load(text, dotenv=dotenv)

    assert "hunter2" not in str(refusal.value)


def test_a_config_does_not_show_its_secrets(load):
    config = load(
        "[agents.a]\napi_key = 'hunter2'\nmcpServers.s = { command = 'x', env = { K = 'hunter2' } }\n"
        "[webhook]\nurl = 'http://127.0.0.1:1'\nsecret = 'hunter2'"
    )

    assert "hunter2" not in repr(config) + config.model_dump_json()
    assert config.agents["a"].mcp_servers["s"].revealed()["env"] == {"K": "hunter2"}


def test_the_real_environment_wins_over_dotenv_and_the_file(load):
    os.environ.update(SHOP_KEY="real", PERDURE_DATABASE_URL="postgres:///real")
    config = load(
        "[server]\ndatabase = { env = 'UNSET' }\n[agents.a]\napi_key = { env = 'SHOP_KEY' }",
        dotenv="export SHOP_KEY=filed\nSHOP_URL=http://${SHOP_KEY}/x # a note",
    )

    assert config.agents["a"].api_key.get_secret_value() == "real"
    assert config.server.database.get_secret_value() == "postgres:///real"
    assert os.environ["SHOP_URL"] == "http://real/x"


def test_reading_again_follows_dotenv_unless_the_config_is_bad(load):
    load("", dotenv="SHOP_KEY=one\nSHOP_GONE=1")
    load("", dotenv="SHOP_KEY=two")
    assert (os.environ["SHOP_KEY"], os.environ.get("SHOP_GONE")) == ("two", None)

    with pytest.raises(SetupError):
        load("oops = 1", dotenv="SHOP_KEY=three\nSHOP_NEW=1")
    assert (os.environ["SHOP_KEY"], os.environ.get("SHOP_NEW")) == ("two", None)


def test_a_bad_line_of_dotenv_is_named(load):
    with pytest.raises(SetupError, match=r"\.env: line 4 is not NAME=VALUE"):
        load("", dotenv="A=1\n\n\nB='open\n")


def test_a_virtual_environment_named_dotenv_is_no_mistake(load, tmp_path):
    (tmp_path / "conf" / ".env").mkdir(parents=True)

    assert list(load("[agents.a]").agents) == ["a"]


def test_dotenv_may_hold_any_text_in_an_ascii_locale(tmp_path):
    (tmp_path / "perdure.toml").touch()
    (tmp_path / ".env").write_text("SHOP_NAME=Zoë", encoding="utf-8")
    script = "import os, perdure.server.config as c; c.load_config(); print(os.environb[b'SHOP_NAME'])"
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    printed = subprocess.check_output([sys.executable, "-c", script], env=ascii_only, text=True)

    assert printed.strip() == repr("Zoë".encode())
