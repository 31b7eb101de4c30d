"""The checks of what agents need: their config and code, the sandbox, and their models."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from perdure.kernel import ModelProvider, ProviderError, State, ToolCallCodec
from perdure.machine import SetupError
from perdure.providers.probe import parts_of, probe
from perdure.server.agents import Agents
from perdure.server.config import Config
from perdure.server.doctor.findings import Finding, counted
from perdure.server.doctor.live import try_model
from perdure.tools import BubblewrapSandbox


async def examine_agents(config: Config, data_dir: Path, *, live: bool) -> AsyncIterator[Finding]:
    try:
        with _warnings_of_tools() as warnings:
            agents = await Agents.load(config, data_dir)
    except SetupError as error:
        yield Finding("config", "fault", str(error))
        yield await _sandbox(config)
        yield Finding("models", "skipped", "The agents must load first.")
        return
    async with contextlib.aclosing(agents):
        source = config.path or "The built-in config"
        yield Finding("config", "ok", f"{source} has {counted(len(agents.names), 'agent')}.")
        for warning in dict.fromkeys(warnings):
            yield Finding("config", "warning", warning)
        yield await _sandbox(config)
        in_use = _models_of(agents)
        models = {id(model): model for model, _ in in_use}
        findings = dict(zip(models, await asyncio.gather(*map(_model, models.values())), strict=True))
        for finding in findings.values():
            yield finding
        for model, codec in in_use if live else ():
            if findings[id(model)].status != "fault":
                async for finding in try_model(model, codec):
                    yield finding


@contextlib.contextmanager
def _warnings_of_tools() -> Iterator[list[str]]:
    """What a daemon would log of the skills and MCP files that it reads."""
    warnings: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())

    logger, collector = logging.getLogger("perdure.tools"), Collector(logging.WARNING)
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.WARNING)  # The command's own log shows only errors.
    logger.addHandler(collector)
    try:
        yield warnings
    finally:
        logger.removeHandler(collector)
        logger.setLevel(level)
        logger.propagate = True


async def _sandbox(config: Config) -> Finding:
    with_bash = {
        name: agent.sandbox.kind
        for name, agent in config.agents.items()
        if "bash" in agent.tools or agent.workspace_setup
    }
    if with_bash and set(with_bash.values()) == {"none"}:
        return _unconfined(list(with_bash))
    try:
        await BubblewrapSandbox.check()
    except SetupError as error:
        if with_bash:
            return Finding("sandbox", "fault", str(error))
        return Finding("sandbox", "warning", f"An agent with bash could not start here. {error}")
    if unconfined := [name for name, kind in with_bash.items() if kind == "none"]:
        return _unconfined(unconfined)
    return Finding("sandbox", "ok", "Commands run confined by bubblewrap.")


def _unconfined(agents: list[str]) -> Finding:
    problem = f"Commands of {', '.join(agents)} run with all the daemon's rights."
    return Finding("sandbox", "warning", f'{problem} Remove sandbox = "none" to confine them.')


def _models_of(agents: Agents) -> list[tuple[ModelProvider, ToolCallCodec]]:
    """Each model that an agent or a client can use, fallbacks included, once for each of its codecs."""
    states = [State(agent=name) for name in agents.names]
    states += [State(agent=agents.names[0], model=model) for model in agents.models]
    pairs = [(part, agent.codec) for agent in map(agents.agent_for, states) for part in parts_of(agent.model)]
    return list({(id(model), codec.name): (model, codec) for model, codec in pairs}.values())


async def _model(model: ModelProvider) -> Finding:
    try:
        found = await probe(model)
    except ProviderError as error:
        return Finding("models", "fault", str(error))
    if found is None:
        return Finding(
            "models", "skipped", f"{model.id} is your own provider, which only `--live` or a run can try."
        )
    return Finding("models", "ok" if found.ready else "warning", found.words)
