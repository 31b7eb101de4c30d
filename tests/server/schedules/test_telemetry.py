"""What firings send to a collector and show to Prometheus."""

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import eventually, free_port
from tests.support.schedule_fixtures import POLLING, TOOLS, Clock, agents, reply, settled
from tests.telemetry.collector import Collector


@pytest.mark.system
async def test_a_firing_is_the_parent_of_its_run_and_is_counted(
    start_daemon, model_server, postgres, database_url
):
    clock, metrics = Clock(postgres, database_url, "2030-01-07T06:00Z"), f"127.0.0.1:{free_port()}"
    with Collector() as collector:
        env = collector.env("http/protobuf") | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        config = agents(model_server.always(reply))
        daemon = start_daemon(config, server=POLLING | {"metrics": metrics}, files=TOOLS, env=env)
        async with daemon.client() as client:
            await client.create_schedule("hourly", "Refund.", cron="0 * * * *")
            await client.create_schedule("orphan", "Hello.", cron="0 * * * *")
            clock.query("update perdure.schedules set agent = 'gone' where name = 'orphan'")
            clock.advance(2 * 3600 + 7)
            _, started = await settled(client, "hourly", 2)
            clock.advance(3600)
            await settled(client, "hourly", 3)

        def span(name):
            return next((span for span in collector.spans if span.name == name), None)

        await eventually(lambda: span("schedule hourly") and span("invoke_agent default"))
        firing = span("schedule hourly")
        assert span("invoke_agent default").parent == firing.id
        assert firing.attributes["perdure.schedule.nominal_time"] == started.nominal_time

    text = httpx2.get(f"http://{metrics}/metrics", trust_env=False).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    seen = {
        sample.labels.get("perdure_outcome", sample.name): sample.value
        for sample in samples
        if "schedule" in sample.name
    }
    assert [seen[outcome] for outcome in ("started", "skipped", "missed", "failed")] == [1, 1, 1, 0]
    assert (seen["perdure_schedule_delay_seconds_sum"], seen["perdure_cluster_schedules_overdue"]) == (7, 1)
    assert "was still" in daemon.logged("firing skipped")[0]["reason"]
