"""docs/config.md says what the config's models say."""

import json
import re
from pathlib import Path

import pytest

from perdure.server.config import (
    Config,
    agent_tables,
    auth_table,
    budget_table,
    load_config,
    schedule_table,
    tables,
)
from perdure.tools import BUILTIN_TOOLS

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "config.md").read_text()
TABLES = {
    "[agents.NAME]": agent_tables.AgentConfig,
    "[[agents.NAME.rules]]": agent_tables.RuleConfig,
    "[agents.NAME.sandbox]": agent_tables.SandboxConfig,
    "[agents.NAME.workspace_setup]": agent_tables.SetupConfig,
    "[models.NAME]": agent_tables.ModelConfig,
    "[providers.NAME]": agent_tables.ProviderConfig,
    "[schedules.NAME]": schedule_table.ScheduleConfig,
    "[auth.NAME]": auth_table.AuthConfig,
    "[budgets.NAME]": budget_table.BudgetConfig,
    "[server]": tables.ServerConfig,
    "[limits]": tables.LimitsConfig,
    "[webhook]": tables.WebhookConfig,
}


def default_as_written(field):
    if field.is_required():
        return "required"
    value = field.default
    if field.default_factory or value in (None, "", [], {}):
        return ""
    return f"`{json.dumps(value).removesuffix('.0')}`"


@pytest.mark.parametrize("heading", TABLES)
def test_each_table_lists_every_key_with_its_default(heading):
    section = PAGE.partition(f"# `{heading}`\n")[2].partition("\n#")[0]
    fields = TABLES[heading].model_fields
    shared = agent_tables.ModelConfig.model_fields.keys() - {"model"} if heading == "[agents.NAME]" else ()

    assert dict(re.findall(r"^\| `(\w+)` \| ?([^|]*?) \|", section, re.MULTILINE)) == {
        key: default_as_written(field) for key, field in fields.items() if key not in shared
    }


def test_every_section_built_in_tool_and_hosting_key_is_named():
    assert {heading.strip("[]").partition(".")[0] for heading in TABLES} == set(Config.model_fields)
    assert [name for name in BUILTIN_TOOLS if f"`{name}`" not in (DOCS / "tools.md").read_text()] == []
    sentence = re.search(r"Only (.*?) may stand beside", PAGE, re.DOTALL)[1]
    assert tuple(re.findall(r"`(\w+)`", sentence)) == agent_tables.HOSTING_KEYS


@pytest.mark.parametrize(
    "example", re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL), ids=lambda text: text[:24]
)
def test_each_example_loads(example, tmp_path, monkeypatch):
    for name in re.findall(r'env = "(\w+)"', example):
        monkeypatch.setenv(name, "set")
    (tmp_path / "perdure.toml").write_text(example)

    assert "default" not in load_config(tmp_path / "perdure.toml").agents
