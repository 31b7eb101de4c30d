"""The tracing middleware in a library's agent."""

import asyncio
import contextlib
import json
import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from perdure.kernel import (
    Agent,
    Approval,
    ProviderError,
    Rule,
    Verdict,
    fake_provider,
    memory_checkpointer,
    policy,
    tool_call,
)
from perdure.kernel.events import Steer
from perdure.kernel.types.messages import Message
from perdure.telemetry import Tracing

SECRET = "sk-live-0123456789abcdefghij"


class Seen(SpanProcessor):
    def __init__(self, **options):
        self.started, self.reader = [], InMemoryMetricReader()
        self.provider = TracerProvider(shutdown_on_exit=False, **options)
        self.provider.add_span_processor(self)
        self._meters = MeterProvider([self.reader], shutdown_on_exit=False)

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def agent(self, replies, *, tracing=None, **options):
        layer = Tracing(self.provider, self._meters, **(tracing or {}))
        return Agent(fake_provider(replies), name="clerk", tools=[refund], middleware=[layer], **options)

    def named(self, prefix):
        return [span for span in self.started if span.name.startswith(prefix)]

    @property
    def names(self):
        return [span.name for span in self.started if span.name != "commit"]

    @property
    def still_open(self):
        return [span.name for span in self.started if span.end_time is None]

    @property
    def failed(self):
        return [span.name for span in self.started if not span.status.is_ok]

    @property
    def metrics(self):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return {metric.name: metric.data.data_points for metric in scope.metrics}


@pytest.fixture
def seen(caplog):
    yield (seen := Seen())
    assert not seen.still_open
    assert not [record for record in caplog.get_records("call") if record.levelno >= logging.WARNING]


async def refund(amount: int, password: str = "") -> str:
    """Give money back."""
    return f"refunded with {SECRET}"


class AskAlways:
    def check(self, call):
        return Verdict("ask")


async def test_a_library_agent_gives_the_daemons_spans_under_its_callers(seen):
    agent = seen.agent([tool_call("refund", amount=5), "Done now."])

    with seen.provider.get_tracer("shop").start_as_current_span("request") as caller:
        result = await agent.send("Refund me")

    turn = ["invoke_agent clerk", "chat model"]
    assert seen.names == ["request", *turn, "execute_tool refund", *turn]
    first, second = seen.named("invoke_agent")
    assert first.parent == second.parent == caller.get_span_context()
    assert [link.context.span_id for link in second.links] == [first.context.span_id]
    commits = seen.named("commit")
    assert sum(span.attributes["perdure.commit.events"] for span in commits) == len(await agent.history())
    [spent] = seen.metrics["gen_ai.client.inference.usage.input_tokens"]
    assert spent.value == result.usage.input_tokens
    assert seen.metrics["gen_ai.invoke_agent.inference_calls"][0].sum == 2
    assert seen.metrics["gen_ai.invoke_agent.tool_calls"][0].sum == 1
    assert not any(
        SECRET in str(span.attributes) or "Refund me" in str(span.attributes) for span in seen.started
    )


async def test_leaving_one_of_two_streams_early_mixes_nothing_up(seen):
    both_called, calls = asyncio.Event(), []

    async def reply(request):
        calls.append(request)
        if len(calls) == 2:
            both_called.set()
        await both_called.wait()
        if request.messages[0].text == "left":
            await asyncio.Event().wait()
        return "Done." if len(request.messages) > 1 else tool_call("refund", amount=1)

    agent = seen.agent(reply)

    async def leave():
        async with contextlib.aclosing(agent.run("left", session="left")) as events:
            async for _ in events:
                await both_called.wait()
                break
        assert trace.get_current_span() is trace.INVALID_SPAN

    await asyncio.gather(leave(), agent.send("stayed", session="stayed"))
    async for _ in agent.run("left", session="dropped"):  # This one is closed by the garbage collector.
        break
    while not [event for event in await agent.history("dropped") if event.type == "done"]:
        await asyncio.sleep(0.01)

    sessions = {
        span.context.trace_id: span.attributes["gen_ai.conversation.id"] for span in seen.named("invoke")
    }
    assert sorted(sessions.values()) == ["dropped", "left", "stayed", "stayed"]
    assert all(span.parent is None for span in seen.named("invoke"))
    for span in seen.named("chat") + seen.named("execute_tool"):
        assert sessions[span.parent.trace_id] == span.attributes["gen_ai.conversation.id"]
    assert not seen.failed


@pytest.mark.parametrize(("allow", "outcomes"), [(True, ["allow", "completed"]), (False, ["deny", "denied"])])
async def test_nothing_is_open_while_a_person_decides(seen, allow, outcomes):
    open_meanwhile = []

    async def person(request):
        open_meanwhile.append(seen.still_open)
        return Approval(allow)

    await seen.agent(
        [tool_call("refund", amount=5), "Done."], policy=AskAlways(), approval_handler=person
    ).send("Go")

    assert open_meanwhile == [[]]
    assert seen.names[2:6] == [
        "execute_tool refund",
        "invoke_agent clerk",
        "wait approval",
        "execute_tool refund",
    ]
    waited = [*seen.named("wait"), seen.named("execute_tool")[1]]
    assert [span.attributes["perdure.outcome"] for span in waited] == outcomes
    assert [point.count for point in seen.metrics["gen_ai.execute_tool.duration"]] == [1]
    assert not seen.failed


async def test_a_wait_for_more_budget_shows_in_the_turn_that_it_held_up(seen):
    async def person(request):
        return "yes"

    await seen.agent([tool_call("refund", amount=5), "Done."], max_tokens=10, input_handler=person).send("Go")

    [wait] = seen.named("wait budget")
    assert wait.parent.span_id == seen.named("invoke_agent")[1].context.span_id


async def test_content_is_sent_when_asked_for_redacted_and_bounded(seen, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "SPAN_ONLY")
    replies = [tool_call("refund", amount=5, password="hunter2"), "Done."]

    await seen.agent(replies, system="Be kind.", compactor=None).send(
        "é" * 7_990 + f" {SECRET} " + "x" * 100_000
    )

    chat, [tool] = seen.named("chat")[1].attributes, seen.named("execute_tool")
    assert json.loads(chat["gen_ai.system_instructions"]) == [{"type": "text", "content": "Be kind."}]
    _, asked, answered = json.loads(chat["gen_ai.input.messages"])
    assert asked["parts"][0]["arguments"] == {"amount": 5, "password": "[redacted]"}
    assert answered["parts"][0]["response"] == tool.attributes["gen_ai.tool.call.result"]
    assert json.loads(chat["gen_ai.output.messages"])[0]["parts"] == [{"type": "text", "content": "Done."}]
    everything = str([dict(span.attributes) for span in seen.started])
    assert "refunded with [redacted]" in everything
    assert "sk-live" not in everything and "hunter2" not in everything
    assert len(everything) < 30_000


async def test_an_overflow_shows_as_a_compaction_and_not_as_an_error(seen):
    too_long = ProviderError("too long", 400, fault="overflow")
    agent = seen.agent([*["Noted. " * 200] * 4, too_long, "Noted."])

    for _ in range(5):
        assert (await agent.send("Note this.")).stop_reason == "stop"

    assert seen.names[8:] == ["invoke_agent clerk", "chat model", "compaction", "chat model"]
    assert seen.named("compaction")[0].attributes["perdure.compaction.reason"] == "overflow"
    assert not seen.failed


async def test_a_made_up_tool_fails_its_span_and_adds_no_series(seen):
    await seen.agent([tool_call("teleport"), "Sorry."]).send("Go")

    assert seen.failed == ["execute_tool teleport"]
    [point] = seen.metrics["gen_ai.execute_tool.duration"]
    assert point.attributes["gen_ai.tool.name"] == "_OTHER"


async def test_a_turn_whose_start_loses_a_race_has_one_span(seen):
    log = memory_checkpointer()
    append, raced = log.append, []

    async def append_after_a_steer(session, events, expected):
        if expected and not raced and any(event.type == "turn_start" for event in events):
            raced.append(await append(session, [Steer(Message.user("Hurry"), seq=expected + 1)], expected))
        return await append(session, events, expected)

    log.append = append_after_a_steer
    agent = seen.agent([tool_call("refund", amount=5), "Done."], checkpointer=log)
    await agent.send("Go")

    logged = [
        event.traceparent.split("-")[2] for event in await agent.history() if event.type == "turn_start"
    ]
    assert raced
    assert [f"{span.context.span_id:016x}" for span in seen.named("invoke_agent")] == logged


async def test_of_two_tracing_layers_only_the_outer_acts(seen):
    inner, agent = Seen(), seen.agent([tool_call("refund", amount=5), "Done.", "Again."])
    agent.middleware = [*agent.middleware, Tracing(inner.provider)]

    await agent.send("Go")
    await agent.send("Once more")

    assert len(seen.named("invoke_agent")) == len(seen.named("chat")) == 3
    assert not inner.started


async def test_turns_that_are_not_sampled_are_still_measured_and_by_the_old_names_if_asked():
    seen = Seen(sampler=ALWAYS_OFF)

    await seen.agent(["Hello there."], tracing={"old_metric_names": True}).send("Hi")

    assert not seen.started
    assert {point.attributes["gen_ai.token.type"] for point in seen.metrics["gen_ai.client.token.usage"]} == {
        "input",
        "output",
    }
    assert "gen_ai.client.operation.duration" in seen.metrics
    assert not [name for name in seen.metrics if name.startswith("gen_ai.client.inference")]


async def test_a_wait_for_a_quorum_names_its_voters(seen):
    people = iter(["ann", "bo"])
    rules = policy(rules=[Rule("refund", "ask", quorum=2)])
    await seen.agent(
        [tool_call("refund", amount=5), "Done."],
        policy=rules,
        approval_handler=lambda request: Approval(True, by=next(people)),
    ).send("Go")

    [wait] = seen.named("wait approval")
    assert wait.attributes["perdure.wait.voters"] == "ann, bo"
