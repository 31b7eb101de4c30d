"""The model that the chart and the compose file name by default fits in the memory that they allow."""

import contextlib
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from perdure.kernel.types.messages import Message
from perdure.providers import make_provider
from perdure.providers.local import server as local
from tests.providers.helpers import ask

DEPLOY = Path(__file__).parents[2] / "deploy"
MIB = 2**20
UNITS = {"Mi": MIB, "Gi": 1024 * MIB, "m": MIB, "g": 1024 * MIB}
LLAMA_SERVER_BYTES = 3_600 * MIB  # With the default model and a full window. The live test checks it.
DAEMON_BYTES = 1024 * MIB


def size(text):
    number, unit = re.fullmatch(r"(\d+)(\w+)", text).groups()
    return int(number) * UNITS[unit]


def needed_by(config):
    agents = tomllib.loads(config)["agents"].values()
    servers = sum(agent.get("model", "local") == "local" for agent in agents)
    prompt_cache = int(local._DEFAULT_ENV["LLAMA_ARG_CACHE_RAM"]) * MIB
    return DAEMON_BYTES + servers * (LLAMA_SERVER_BYTES + prompt_cache)


def test_the_charts_default_model_fits_its_memory_limit():
    values = yaml.safe_load((DEPLOY / "helm/perdure/values.yaml").read_text())
    assert size(values["resources"]["limits"]["memory"]) >= needed_by(values["config"])


def test_no_limit_in_the_compose_file_is_too_small_for_its_model():
    services = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())["services"]
    needed = needed_by((DEPLOY / "compose/config/perdure.toml").read_text())
    for replica in (services["perdure-1"], services["perdure-2"]):
        limits = replica.get("deploy", {}).get("resources", {}).get("limits", {})
        limit = replica.get("mem_limit") or limits.get("memory")
        assert limit is None or size(limit) >= needed


@pytest.mark.live
@pytest.mark.timeout(1800)
async def test_the_real_model_takes_no_more_than_is_reckoned():
    server = local.LocalServer()
    try:
        provider = make_provider(
            "llamacpp:local", base_url=await server.start(), api_key=server.api_key, max_output_tokens=8
        )
        async with contextlib.aclosing(provider):
            await ask(provider, Message.user("Count on: " + "one two three " * 200))  # Over one batch.
        status = Path(f"/proc/{server._child.pid}/status").read_text()
    finally:
        await server.stop()
    peak_bytes = int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024
    print(f"llama-server's peak: {peak_bytes // MIB} MiB")
    assert LLAMA_SERVER_BYTES * 0.8 < peak_bytes <= LLAMA_SERVER_BYTES
