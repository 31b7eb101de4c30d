"""A daemon with hazardous tools, and ways to look at it."""

import asyncio
import contextlib
from pathlib import Path

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import agent_table, eventually, free_port

_TOOLS = ("die", "die_later", "parse", "nop", "pause", "wait_for", "hang", "plain", "image_bytes_held")


def hazardous(shop, extra="", **server):
    """The arguments for `start_daemon`. The daemon serves metrics."""
    tools = ["shop_tools:refund", "shop_tools:awkward", *(f"hazards:{name}" for name in _TOOLS)]
    table = agent_table(shop.model, tools=tools, ask=["refund"], max_turns=500, context_window=10**8)
    options = shop.daemon_options(metrics=f"127.0.0.1:{free_port()}", **server)
    options["files"]["hazards.py"] = Path(__file__).with_name("hazards.py").read_text()
    return {"config": f"{table}\n{extra}", **options}


async def metric(daemon, name):
    async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
        text = (await http.get(f"http://{daemon._server['metrics']}/metrics")).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return sum(sample.value for sample in samples if sample.name == name)


async def until_metric(daemon, name, holds):
    async def has_come():
        return holds(await metric(daemon, name))

    await eventually(has_come)


def resident_mb(daemon, field="VmRSS"):
    return process_status(daemon, field) / 1024


def process_status(daemon, field):
    lines = Path(f"/proc/{daemon.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


@contextlib.asynccontextmanager
async def supervised(*daemons):
    """Restart each daemon whenever it dies. Yields the list of those that did."""
    deaths = []

    async def supervise():
        while True:
            for daemon in daemons:
                if daemon.process.poll() is not None:
                    deaths.append(daemon)
                    daemon.start(wait=False)
            await asyncio.sleep(0.05)

    supervising = asyncio.create_task(supervise())
    try:
        yield deaths
    finally:
        supervising.cancel()
