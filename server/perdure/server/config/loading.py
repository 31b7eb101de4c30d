"""Reads the config file, and checks what one table says of another."""

import os
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from perdure.server.config.files import dotenv_applied, read_text
from perdure.server.config.mistakes import explain, mistake, not_among
from perdure.server.config.tables import Config
from perdure.server.config.values import Reading

_Edit: TypeAlias = Callable[[dict[str, Any]], None]

_USUAL_FILE = Path("perdure.toml")
_DEFAULT_AGENTS = {"default": {"model": "local", "tools": ["read_file", "write_file"]}}
_OVERRIDES = {"database": "PERDURE_DATABASE_URL", "advertise": "PERDURE_ADVERTISE"}
_LOOKALIKES = {"“”‘’": "curly quotes", "\u00a0\u2007\u202f\u3000\u200b\ufeff": "an unusual space"}


def load_config(path: Path | None = None, edit: _Edit = lambda document: None) -> Config:
    """Read `path`, or else `./perdure.toml` if there is one. Any mistake raises `SetupError`.

    A config that names no agent gets one, `default`, on the local model. The variables of a `.env` beside
    the file go into this process's environment, unless the real environment has them. `edit` may change
    what was read, before it is checked.
    """
    if path is None and not os.path.lexists(_USUAL_FILE):
        return _validate({}, None, edit)
    path = (path or _USUAL_FILE).expanduser().absolute()
    document = _parse(path)
    with dotenv_applied(path.with_name(".env")):
        return _validate(document, path, edit)


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise mistake(path, (), "not valid TOML: it is nested too deeply") from None
    except ValueError as error:
        raise mistake(path, (), f"not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None


def _syntax_hint(text: str, error: str) -> str:
    place = re.search(r"at line (\d+)", error)
    line = text.split("\n")[int(place[1]) - 1 if place else -1]
    for characters, name in _LOOKALIKES.items():
        if set(characters) & set(line):
            return f" That line has {name}: type it again plainly."
    if "\\" in line:
        return " Put text that has a backslash in 'single quotes'."
    return " Text goes in quotes." if error.startswith("Invalid value") else ""


def _validate(document: dict[str, Any], path: Path | None, edit: _Edit) -> Config:
    edit(document)
    if document.get("agents", {}) == {}:
        document["agents"] = _DEFAULT_AGENTS
    if os.environ.get("PERDURE_TEMPORARY"):  # For evals, which must not reach or start anything real.
        document["server"] = {"log_level": "error", "public_url": "http://callbacks.invalid"}
        document.pop("webhook", None)
        document.pop("schedules", None)
    elif isinstance(server := document.setdefault("server", {}), dict):
        server.update((key, os.environ[name]) for key, name in _OVERRIDES.items() if os.environ.get(name))
    own_files = [file.resolve() for file in (path, path.with_name(".env")) if file.is_file()] if path else []
    reading = Reading(path.parent if path else Path.cwd(), path, own_files)
    try:
        config = Config.model_validate(document, context=reading)
    except ValidationError as failure:
        raise explain(path, Config, failure) from None
    _check_subagents(config)
    _check_schedules(config)
    _check_issuers(config)
    return config


def _check_schedules(config: Config) -> None:
    default = next(iter(config.agents)) if len(config.agents) == 1 else "default"
    for name, schedule in config.schedules.items():
        if (agent := config.agents.get(schedule.agent or default)) is None:
            missing = f"this key is required. The agents are: {', '.join(config.agents)}"
            problem = not_among(schedule.agent, config.agents, "agent") if schedule.agent else missing
            raise config.mistake("schedules", name, "agent", problem=problem)
        if agent.tenants and schedule.tenant not in agent.tenants:
            problem = f"the agent is open only to the tenants {', '.join(agent.tenants)}"
            raise config.mistake("schedules", name, "tenant", problem=problem)


def _check_issuers(config: Config) -> None:
    for name, table in config.auth.items():
        for agent in table.agents:
            if agent not in config.agents:
                raise config.mistake("auth", name, "agents", problem=not_among(agent, config.agents, "agent"))
        for other_name, other in config.auth.items():
            if other is table or other.issuer != table.issuer:
                continue
            if other.audience == table.audience:
                problem = f"auth.{other_name} has the same issuer and audience. Make them one table"
                raise config.mistake("auth", name, "audience", problem=problem)
            if other.user_claim != table.user_claim:  # One person would count twice in a quorum.
                problem = f"auth.{other_name} has the same issuer, so it must have the same user_claim"
                raise config.mistake("auth", name, "user_claim", problem=problem)


def _check_subagents(config: Config) -> None:
    for name, agent in config.agents.items():
        for subagent in agent.subagents:
            if subagent not in config.agents:
                problem = not_among(subagent, config.agents, "agent")
                raise config.mistake("agents", name, "subagents", problem=problem)
