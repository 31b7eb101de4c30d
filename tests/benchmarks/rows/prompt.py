"""A step whose model is reached over HTTP, and is sent a long history each time.

Each contender takes one long run. The model's server holds every reply until it is that contender's turn,
and times it from the reply to the next whole request, so the server's own work is not counted.
"""

import asyncio
import contextlib
import json
import time
from collections import defaultdict

from aiohttp import web

from tests.benchmarks.contenders.script import MODEL_URL_VARIABLE, RESULT_BYTES, call_id, result_of
from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.race import FORMS, Race
from tests.benchmarks.stage import DAEMON, DBOS, LANGGRAPH, LIBRARY, PEERS

CHARS_PER_TOKEN = 4
CALLS_A_TURN = 4  # In the history. A measured step has one.
STEPS_A_ROUND = 2

_TIMEOUT_S = 120


async def prompt(stage):
    """A step over HTTP, with a prompt of 128,000 tokens."""
    tokens, rounds = stage.size((128_000, 30), (2048, 1))
    turns = tokens * CHARS_PER_TOKEN // RESULT_BYTES // CALLS_A_TURN
    calls = turns * CALLS_A_TURN + (rounds + 1) * STEPS_A_ROUND
    names = stage.among(LIBRARY, DAEMON, DBOS, LANGGRAPH, "openai-agents", "pydantic-ai on DBOS")
    models, spent_ms, sent = {}, defaultdict(list), []
    async with Race(stage) as race:
        for name in names:
            model = models[name] = await race.enter_async_context(HeldModel(name).serving())
            await race.enter([name], env={MODEL_URL_VARIABLE: model.url})
            await model.begin(race.entrants[name][0].ask("run", ["long"], calls))
        await asyncio.gather(*(model.take_turns(turns, CALLS_A_TURN) for model in models.values()))
        for number in range(rounds + 1):  # The first warms up.
            for name in names:
                await asyncio.sleep(0.02)  # For what the last one did after its request had left.
                seconds = await models[name].take_turns(STEPS_A_ROUND, 1)
                if number:
                    spent_ms[name].append(seconds * 1000 / STEPS_A_ROUND)
                    sent.append(models[name].tokens)
            names.reverse()
        for name, model in models.items():
            await model.finish()
            assert await race.entrants[name][0].ask("results_stored", "long") == calls
    title = f"{tokens:,}-token prompt over HTTP"
    cost = Comparison(title, "ms a step", spent_ms)
    found = [cost]
    for form, name in FORMS.items():
        found += cost.ratio(f"{title}, {form}: time a step", name, PEERS, ("at most", 0.5))
    assert min(sent) >= tokens
    return [*found, Figure(f"{title}: the prompts as received", sent, "tokens")]


class HeldModel:
    """A Chat Completions server for one run. It holds each request until it is told to answer."""

    def __init__(self, name):
        self.url, self.tokens = None, 0
        self._name, self._calls = name, 0
        self._requests, self._replies = asyncio.Queue(1), asyncio.Queue(1)
        self._run, self._streams = None, False

    @contextlib.asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_post("/v1/chat/completions", self._answer)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
            yield self
        finally:
            await runner.cleanup()

    async def begin(self, run):
        self._run = asyncio.ensure_future(run)
        await self._next_request()

    async def take_turns(self, turns, calls):
        """Ask for so many tool calls in each turn, and return the seconds that the contender took in all."""
        seconds = 0
        for _ in range(turns):
            steps = range(self._calls + 1, self._calls + calls + 1)
            self._calls += calls
            self._replies.put_nowait(_reply(steps, self.tokens, self._streams))
            began = time.perf_counter()
            seconds += await self._next_request() - began
        return seconds

    async def finish(self):
        self._replies.put_nowait(_reply((), self.tokens, self._streams))
        await asyncio.wait_for(self._run, _TIMEOUT_S)

    async def _answer(self, request):
        body = await request.read()
        self._requests.put_nowait((time.perf_counter(), body))
        return await self._replies.get()

    async def _next_request(self):
        """Check that it holds every result so far, whole, and return when it arrived."""
        arrival = asyncio.ensure_future(self._requests.get())
        await asyncio.wait([arrival, self._run], timeout=_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        if not arrival.done():
            arrival.cancel()
            failure = self._run.exception() if self._run.done() else None
            raise RuntimeError(f"{self._name} sent no request after {self._calls} calls") from failure
        arrived, body = arrival.result()
        request = json.loads(body)
        results = [message["content"] for message in request["messages"] if message["role"] == "tool"]
        expected = [result_of(step) for step in range(1, self._calls + 1)]
        assert results == expected, f"{self._name} did not send the whole history"
        self.tokens = sum(map(len, results)) // CHARS_PER_TOKEN
        self._streams = request.get("stream", False)
        return arrived


def _reply(steps, prompt_tokens, streams):
    calls = [
        {
            "id": call_id(step),
            "type": "function",
            "function": {"name": "lookup", "arguments": f'{{"step":{step}}}'},
        }
        for step in steps
    ]
    message = {"role": "assistant", "content": "I will look that up." if calls else "done"}
    ending = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 20, "total_tokens": prompt_tokens + 20}
    head = {"id": f"chatcmpl-{call_id(0)}", "created": 1_700_000_000, "model": "scripted"}
    if not streams:
        choice = {**ending, "message": message | ({"tool_calls": calls} if calls else {})}
        return web.json_response({**head, "object": "chat.completion", "choices": [choice], "usage": usage})
    deltas = [message, *({"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls))]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks += [{"choices": [{**ending, "delta": {}}]}, {"choices": [], "usage": usage}]
    events = [json.dumps({**head, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    text = "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))
    return web.Response(text=text, content_type="text/event-stream")
