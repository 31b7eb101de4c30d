"""The alert rules and the dashboard's queries, in a real Prometheus that scrapes a real daemon."""

import json
import re
import subprocess
from pathlib import Path

import httpx2
import pytest
import yaml

from tests.support.daemon import eventually, free_port
from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import pending

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture
def prometheus(program, tmp_path):
    """Yields Prometheus's own address, and the one that it scrapes."""
    address, target = f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "alerts.yaml")],
        "scrape_configs": [{"job_name": "perdure", "static_configs": [{"targets": [target]}]}],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    command = [program("prometheus", "prometheus"), f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        yield address, target
        process.kill()


async def test_every_panel_has_data_and_the_alerts_notice_a_dead_daemon(prometheus, start_daemon, own_shop):
    address, target = prometheus
    daemon = start_daemon(
        own_shop.config() + '[agents.remote]\ntools = "billing/*"', **own_shop.daemon_options(metrics=target)
    )
    name = own_shop.script(
        Reply("On it.", Call("deploy"), input_tokens=9, cache_read_tokens=5),
        "Done.",
        Call("refund", {"amount": 1}),
    )
    async with daemon.client() as client:
        await client.send(name, session=name)
        await client.start("Now refund.", session=name)
        await pending(client, name)

    async with httpx2.AsyncClient(base_url=f"http://{address}/api/v1", trust_env=False) as api:

        async def ask(path, **parameters):
            response = await api.get(path, params=parameters)
            assert response.status_code == 200, response.text
            return response.json()["data"]

        async def has_data(query):
            query = query.replace("$job", "perdure").replace("$__rate_interval", "1m")
            return (await ask("/query", query=query))["result"]

        async def rules():
            [group] = (await ask("/rules"))["groups"]
            assert not [rule for rule in group["rules"] if rule.get("lastError")]
            return {rule["name"] for rule in group["rules"] if rule["health"] != "ok" or rule["alerts"]}

        async def alerting(names):
            return await rules() == names

        dashboard = (DEPLOY / "grafana-dashboard.json").read_text()
        for panel in json.loads(dashboard)["panels"]:
            for each in panel.get("targets", ()):
                print(each["expr"])
                await eventually(lambda each=each: has_data(each["expr"]))
        shared = {name for name in await ask("/label/__name__/values") if name.startswith("perdure_cluster_")}
        assert shared == set(re.findall(r"perdure_cluster_\w+", dashboard))
        await eventually(lambda: alerting(set()))
        daemon.kill()
        await eventually(lambda: alerting({"PerdureDown"}))
