"""What a real daemon sends to a collector, and shows to Prometheus."""

import asyncio
import json
import re
import subprocess
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import yaml
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client.parser import text_string_to_metric_families

from perdure.v1.runs_pb2 import WatchRequest
from perdure.v1.runs_pb2_grpc import RunServiceStub
from tests.support.daemon import PERDURE, Daemon, agent_table, eventually, free_port
from tests.support.model_server import Call, HttpError, Reply, ScriptedModel
from tests.support.shop_fixtures import Shop, finished, of_type, pending
from tests.telemetry.collector import Collector

ROOT = Path(__file__).parents[2]
SECRET = "sk-live-0123456789abcdefghij"
LOGGING_TOOL = '''
import structlog
from opentelemetry import trace

def audit() -> str:
    """Logs a line inside a span of its own."""
    structlog.get_logger().info("audited")
    with trace.get_tracer("shop").start_as_current_span("ledger query"):
        return "the books balance"
'''


def test_what_a_daemon_reports(story):
    """One test, so that parallel workers do not each live through the story."""
    check_each_turn_is_a_trace_through_an_approval_a_kill_and_a_subagent(story)
    check_no_span_is_open_during_a_wait_which_shows_once_it_is_over(story)
    check_attributes_follow_the_conventions(story)
    check_a_turn_that_a_kill_cut_short_goes_on_in_its_trace(story)
    check_turns_join_the_callers_trace(story)
    check_a_failed_model_call_marks_its_spans(story)
    check_no_content_or_secret_is_sent(story)
    check_log_lines_name_their_span(story)
    check_metrics_say_what_happened(story)
    check_the_dashboard_and_alerts_name_only_what_the_daemon_emits(story)


@pytest.fixture
def story(database_url, tmp_path):
    """One daemon's life. It exports over gRPC, is killed, and comes back exporting over HTTP."""
    with ScriptedModel() as model, Collector() as collector:
        shop, metrics = Shop(tmp_path, model), f"127.0.0.1:{free_port()}"
        options = shop.daemon_options(metrics=metrics)
        options["files"]["books.py"] = LOGGING_TOOL
        options["env"] |= collector.env("grpc") | {
            "OTEL_BSP_SCHEDULE_DELAY": "50",
            "OTEL_METRIC_EXPORT_INTERVAL": "1000",
            "OTEL_SERVICE_NAME": "shop-agents",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-team=refunds",
        }
        config = (
            shop.config(["shop_tools:refund", "shop_tools:deploy", "books:audit"])
            + '[agents.far]\ntools = "far/*"'
        )
        shop.daemon = Daemon(tmp_path / "daemon", database_url, config, **options)
        try:
            yield asyncio.run(live_through(shop, collector, metrics))
        finally:
            shop.daemon.kill()
            print(shop.daemon.output)


async def live_through(shop, collector, metrics):
    daemon, story = shop.daemon.start(), SimpleNamespace(collector=collector, daemon=shop.daemon)
    delegate = Call("subagent", {"agent": "helper", "prompt": shop.script("Checked.")})
    story.main = main = shop.script(
        Reply("Let ", "me look.", Call("audit", id="call_abc"), input_tokens=120, output_tokens=7),
        Call("refund", {"amount": 5, "token": SECRET}),
        delegate,
        "All done.",
    )
    story.cut = cut = shop.script(Call("deploy", {"gate": shop.new_gate()}), "It may have deployed.")
    story.joined = shop.script(Call("audit"), Reply("Fine.", input_tokens=50, cache_read_tokens=20))
    story.failing = shop.script(HttpError(400, f"no such thing as {SECRET}"))

    async def shows(name, value, nonzero="perdure_database_up"):
        return (seen := await scrape(metrics)).get(name) == value and seen[nonzero] and seen

    async with daemon.client() as client:
        await client.start(main, session=main)
        await client.start(cut, session=cut)
        [request] = await pending(client, main)
        await eventually(lambda: shop.journal(cut) and len(turns(collector.spans, main)) == 2)
        await eventually(lambda: "gen_ai.execute_tool.duration" in collector.metric_names("grpc"))
        story.while_waiting = await eventually(lambda: shows("perdure_cluster_approvals_pending", 1))
        stalled = grpc.insecure_channel(daemon.address, [("grpc.http2.bdp_probe", 0)])
        token = [("authorization", f"Bearer {daemon.token}")]
        next(frames := RunServiceStub(stalled).Watch(WatchRequest(session=cut), metadata=token))
        for _ in range(4):  # More than the connection holds for a viewer that does not read.
            await client.steer(cut, "x " * 30_000)
        story.with_a_stalled_viewer = await eventually(
            lambda: shows("perdure_viewers", 1, "perdure_viewer_lag")
        )

    daemon.env |= collector.env("http/protobuf")
    daemon.restart()
    frames.cancel()
    stalled.close()
    async with daemon.client() as client:
        await client.approve(request.id)
        story.log = await finished(client, main)
        story.cut_log = await finished(client, cut)
        with TracerProvider().get_tracer("test").start_as_current_span("caller") as story.caller:
            await client.send(story.joined, session=story.joined)
        await client.send(story.failing, session=story.failing)
        async with client.watch(main) as events:
            await anext(events)
            await eventually(lambda: shows("perdure_viewers", 1))
        await eventually(lambda: shows("perdure_viewers", 0))
        story.at_the_end = await eventually(lambda: shows("perdure_sessions_owned", 0))
    story.exposition = fetch(metrics)
    await eventually(lambda: turns(collector.spans, story.failing))
    await eventually(lambda: "gen_ai.execute_tool.duration" in collector.metric_names("http/protobuf"))
    assert daemon.stop() == 0
    story.spans, story.request = collector.spans, request
    return story


def fetch(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as page:
        return page.read().decode()


def samples(exposition):
    return [sample for family in text_string_to_metric_families(exposition) for sample in family.samples]


async def scrape(address):
    totals = {}
    for sample in samples(await asyncio.to_thread(fetch, address)):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def turns(spans, session):
    return [
        span
        for span in spans
        if span.name.startswith("invoke_agent") and span.attributes["gen_ai.conversation.id"] == session
    ]


def outline(spans, parent):
    """The tree under a span as indented lines, without commits."""
    lines = []
    for span in spans:
        if span.parent == parent.id and span.name != "commit":
            assert span.trace_id == parent.trace_id
            outcome = span.attributes.get("perdure.outcome")
            lines += [span.name + (f" ({outcome})" if outcome else "")]
            lines += [f"  {line}" for line in outline(spans, span)]
    return lines


def named(spans, name, trace):
    return [span for span in spans if span.name == name and span.trace_id == trace.trace_id]


def check_each_turn_is_a_trace_through_an_approval_a_kill_and_a_subagent(story):
    roots = [span for span in turns(story.spans, story.main) if not span.parent]

    assert [outline(story.spans, root) for root in roots] == [
        ["chat scripted", "execute_tool audit (completed)", "  ledger query"],
        [
            "chat scripted",
            "execute_tool refund (waiting)",
            "invoke_agent default",
            "  wait approval (allow)",
            "  execute_tool refund (completed)",
        ],
        [
            "chat scripted",
            "execute_tool subagent (waiting)",
            "  invoke_agent helper",
            "    chat scripted",
            "invoke_agent default",
            "  wait subagent",
            "  execute_tool subagent (completed)",
        ],
        ["chat scripted"],
    ]
    assert len({root.trace_id for root in roots}) == 4
    assert [root.links for root in roots] == [[], *([root.id] for root in roots[:-1])]
    assert [root.protocol for root in roots] == ["grpc", "grpc", "http/protobuf", "http/protobuf"]
    assert [root.attributes["perdure.turn"] for root in roots] == [1, 2, 3, 4]
    logged = [start.traceparent.split("-")[1:3] for start in of_type(story.log, "turn_start")]
    assert logged == [[root.trace_id, root.id] for root in roots]
    assert all(any(span.parent == root.id for span in named(story.spans, "commit", root)) for root in roots)
    assert not any(span.failed for span in story.spans if span.trace_id in {r.trace_id for r in roots})


def check_no_span_is_open_during_a_wait_which_shows_once_it_is_over(story):
    _, parked, resumed, *_ = turns(story.spans, story.main)
    [wait] = named(story.spans, "wait approval", parked)
    [asked], [answered] = of_type(story.log, "approval_request"), of_type(story.log, "approval_resolved")

    assert parked.attributes["perdure.outcome"] == "waiting"
    assert parked.end < answered.time <= resumed.start
    assert (resumed.links, resumed.attributes["perdure.resumed"]) == ([parked.id], True)
    assert resumed.resource["service.instance.id"] != parked.resource["service.instance.id"]
    assert wait.start == pytest.approx(asked.time, abs=1e-3)
    assert wait.end >= answered.time
    assert wait.attributes["perdure.wait.request"] == story.request.id
    assert wait.attributes["perdure.wait.rules"] == asked.rule != ""
    assert wait.attributes["perdure.wait.answered_by"] == answered.by != ""


def check_attributes_follow_the_conventions(story):
    turn = turns(story.spans, story.main)[0]
    [chat], [tool] = named(story.spans, "chat scripted", turn), named(story.spans, "execute_tool audit", turn)

    assert turn.resource["service.name"] == "shop-agents"
    assert turn.attributes == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "default",
        "gen_ai.conversation.id": story.main,
        "gen_ai.request.model": "scripted",
        "perdure.tenant": "default",
        "perdure.run": 1,
        "perdure.turn": 1,
    }
    assert chat.is_client and not turn.is_client and not tool.is_client
    assert 0 < chat.attributes["gen_ai.response.time_to_first_chunk"] < chat.end - chat.start
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "scripted",
        "gen_ai.conversation.id": story.main,
        "gen_ai.usage.input_tokens": 120,
        "gen_ai.usage.output_tokens": 7,
        "gen_ai.response.finish_reasons": ["tool_calls"],
        "server.address": "127.0.0.1",
    }
    assert {key: chat.attributes.get(key) for key in expected} == expected
    assert tool.attributes == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "audit",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": "call_abc",
        "gen_ai.agent.name": "default",
        "gen_ai.conversation.id": story.main,
        "perdure.call.id": "call00001",
        "perdure.outcome": "completed",
    }


def check_a_turn_that_a_kill_cut_short_goes_on_in_its_trace(story):
    resumed, after = turns(story.spans, story.cut)
    _, trace_id, lost_span, _ = of_type(story.cut_log, "turn_start")[0].traceparent.split("-")

    assert (resumed.trace_id, resumed.parent, after.links) == (trace_id, lost_span, [lost_span])
    [tool] = named(story.spans, "execute_tool deploy", resumed)
    assert (tool.parent, tool.failed, tool.attributes["error.type"]) == (resumed.id, True, "outcome_unknown")


def check_turns_join_the_callers_trace(story):
    first, second = turns(story.spans, story.joined)
    caller = story.caller.get_span_context()

    for turn in (first, second):
        assert (turn.trace_id, turn.parent) == (f"{caller.trace_id:032x}", f"{caller.span_id:016x}")
    assert second.links == [first.id]


def check_a_failed_model_call_marks_its_spans(story):
    [turn] = turns(story.spans, story.failing)
    [chat] = named(story.spans, "chat scripted", turn)

    assert (turn.failed, turn.attributes["error.type"]) == (True, "ProviderError")
    assert (chat.failed, chat.attributes["error.type"]) == (True, "400")


def check_no_content_or_secret_is_sent(story):
    sent = b"".join(body for *_, body in story.collector.received) + story.exposition.encode()

    for words in (SECRET, story.daemon.token, "me look", "the books balance", "You help.", "no such thing"):
        assert words.encode() not in sent
    assert story.main not in story.exposition
    assert {headers["x-team"] for _, _, headers, _ in story.collector.received} == {"refunds"}


def check_log_lines_name_their_span(story):
    tools = [span for span in story.spans if span.name == "execute_tool audit"]

    lines = story.daemon.logged("audited")
    assert [(line["trace_id"], line["span_id"]) for line in lines] == [(t.trace_id, t.id) for t in tools]
    assert "Traceback" not in story.daemon.output


def check_metrics_say_what_happened(story):
    waiting, end = story.while_waiting, story.at_the_end

    assert waiting["perdure_cluster_sessions_waiting"] == waiting["perdure_cluster_sessions_active"] == 1
    assert waiting["perdure_cluster_approvals_oldest_age_seconds"] > 0
    assert waiting["perdure_takeovers_total"] == 0
    assert 0 < story.with_a_stalled_viewer["perdure_viewer_lag"] <= 4
    assert end["perdure_takeovers_total"] == end["perdure_database_up"] == 1
    assert end["perdure_cluster_sessions_stuck"] == 0
    assert end["perdure_cluster_approvals_pending"] == end["perdure_viewer_lag"] == 0
    assert end["perdure_runs_total"] == 5
    assert end["perdure_commit_duration_seconds_count"] == end["perdure_commit_batch_size_count"] > 0
    # Only the seven calls since the restart: reading the log again counts nothing.
    assert end["gen_ai_client_inference_duration_seconds_count"] == 7
    assert end["gen_ai_client_inference_usage_cache_read_input_tokens_total"] == 20
    for protocol in ("grpc", "http/protobuf"):
        assert {"gen_ai.execute_tool.duration", "perdure.takeovers"} <= story.collector.metric_names(protocol)


def check_the_dashboard_and_alerts_name_only_what_the_daemon_emits(story):
    panels = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text())["panels"]
    groups = yaml.safe_load((ROOT / "deploy/alerts.yaml").read_text())["groups"]
    queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    queries += [rule["expr"] for group in groups for rule in group["rules"]]
    emitted = {}
    for sample in samples(story.exposition):
        emitted.setdefault(sample.name, {"instance", "job"}).update(sample.labels)

    assert len(queries) > 20
    for query in queries:
        bare = re.sub(r'"[^"]*"|\[[^]]*]', "", query)
        groupings = r"\{([^}]*)}|\bby \(([^)]*)\)"
        labels = set(re.findall(r"\w+", " ".join(map("".join, re.findall(groupings, bare)))))
        words = re.findall(r"\b[a-z_]\w*\b(?!\s*\()", re.sub(groupings, "", bare))
        metrics = set(words) - {"and", "or", "unless"}
        assert metrics and metrics <= emitted.keys(), query
        assert labels <= set().union(*(emitted[metric] for metric in metrics)), query


TRACED_WORKER = """
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

_provider = TracerProvider()
_provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(_provider)

def audit() -> str:
    with trace.get_tracer("shop").start_as_current_span("ledger query"):
        return "the books balance"
"""


@pytest.mark.system
async def test_a_call_on_a_worker_is_in_its_turns_trace(start_daemon, own_shop):
    with Collector() as collector:
        env = collector.env("http/protobuf") | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        config = agent_table(own_shop.model, tools=["books/*"])
        daemon = start_daemon(config, env=env, files={"books.py": TRACED_WORKER})
        command = [*PERDURE, "worker", "books", "--pool", "books"]
        with subprocess.Popen(command, cwd=daemon.folder, env=daemon.env, stderr=subprocess.PIPE) as worker:
            try:
                assert worker.stderr.readline().startswith(b"Serving")
                async with daemon.client() as client:
                    await client.send(own_shop.script(Call("audit"), "Done."))
                await eventually(lambda: sum(it.name == "execute_tool audit" for it in collector.spans) == 3)
            finally:
                worker.kill()
        spans = collector.spans

    calls = {it.attributes.get("perdure.outcome"): it for it in spans if it.name == "execute_tool audit"}
    (wait,), (query,) = ([it for it in spans if it.name == name] for name in ("wait offer", "ledger query"))
    assert (query.parent, calls[None].parent) == (calls[None].id, calls["waiting"].id)
    assert len({it.trace_id for it in (wait, query, *calls.values())}) == 1
    assert (wait.attributes["perdure.wait.pool"], wait.attributes["perdure.outcome"]) == ("books", "claimed")
    assert calls["completed"].start < query.start < query.end < calls["completed"].end
