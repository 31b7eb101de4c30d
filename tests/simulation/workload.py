"""A model, tools and people that do a little of everything, as the seed decides."""

import asyncio
import functools
import json
from contextlib import suppress

from perdure.kernel import (
    ApprovalRequest,
    BackgroundStarted,
    CompactionRequested,
    InputRequest,
    Message,
    Middleware,
    ModelResponse,
    ProviderError,
    RefusedError,
    SessionCreated,
    TextDelta,
    Tool,
    ToolCall,
    Usage,
    create_agent,
    policy,
    retry,
)
from perdure.kernel.core.commands import Answer, Cancel, Log, Send
from tests.simulation import orders
from tests.simulation.history import Ack, ModelCall, ToolRun

ROOT = "root"
NEEDS_APPROVAL, NEEDS_QUORUM, FORBIDDEN = "refund", "payout", "wipe"
RETRY_SAFE = {"lookup", "ask_user", "export", "delegate"}
RUNS_AGAIN = {*RETRY_SAFE, *orders.ORDERS}
_NAMES = [*sorted(RUNS_AGAIN), NEEDS_APPROVAL, FORBIDDEN, "pay", "transfer", "confirm", "spawn", "stubborn"]
_POLICY = policy(ask=NEEDS_APPROVAL, deny=FORBIDDEN)
_WAITS_S = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1)


class Workload(Middleware):
    """Also a layer of the agent, since only there does a model call know its session."""

    id = "simulated:model"

    def __init__(self, cluster, always=None):
        self.cluster, self.random, self.history = cluster, cluster.random, cluster.history
        self.calls_left = self.random.randint(1, 7)
        self.names = self.random.sample(_NAMES, 3)  # Few kinds at a time makes each one's races likelier.
        self.names[:2] = [always] * 2 if always else self.names[:2]
        self.commands_sent = 0
        self.intrusions_left = self.random.randint(0, 4)
        hooks = [_Hooks()] if self.random.random() < 0.3 else []
        cluster.on_commit = self._react
        cluster.agent = create_agent(
            self,
            system="Be brief.",
            tools=[_tool(name) for name in dict.fromkeys(self.names)],
            middleware=[*hooks, retry(base_delay_s=0.02, jitter=self.random.random), self],
            policy=_POLICY,
            max_turns=self.random.choice((2, 50, 50, 50)),
            max_parallel_tools=self.random.choice((1, 10, 10)),
            max_tokens=self.random.choice((None, None, None, 40)),
            approval_deadline_s=self.random.choice((None, 0.03)),
        )

    def start(self, rounds):
        self._send(ROOT, Send, Message.user("go"), creates=SessionCreated("agent"))
        if rounds > 1:
            self.cluster.spawn(self._come_back(rounds - 1))

    async def _come_back(self, rounds):
        """Bring the same session more work and more faults, whatever state the last round has left it in."""
        for _ in range(rounds):
            await asyncio.sleep(self.random.choice((0.1, 0.5, 2.0)))
            self.calls_left, self.intrusions_left = self.random.randint(1, 7), self.random.randint(0, 2)
            self.cluster.faults_left = self.random.randint(0, 3)
            mode = self.random.choice(("steer", "follow_up", "interrupt"))
            self._send(ROOT, Send, Message.user(f"input {self.commands_sent}"), mode)

    # The model

    async def wrap_model_call(self, ctx, next):
        return await next(ctx.replace(model=_Model(self, ctx)))

    def stream(self, request):
        raise AssertionError("wrap_model_call puts another model in this one's place")

    def reply(self):
        count = min(self.calls_left, self.random.choice((0, 1, 1, 1, 2, 3)))
        self.calls_left -= count
        names = self.random.choices([*self.names, "missing"], (5, 5, 5, 1), k=count)
        calls = [ToolCall(name, f'{{"n":{self.random.randint(1, 3)}}}', "same-id") for name in names]
        return Message.assistant("Well then.", *calls)

    # The people, who act just when something has been committed, so as to race with what follows it

    def _react(self, session, events):
        for event in events:
            orders.react(self, session, event)
            if isinstance(event, ApprovalRequest | InputRequest):
                for _ in range(self.random.choice((0, 1, 1, 1, 1, 1, 2, 2))):
                    self._answer(session, event)
            elif isinstance(event, BackgroundStarted) and self.random.random() < 0.3:
                self._send(session, Cancel, event.id)
        if self.intrusions_left and self.random.random() < 0.3:
            self.intrusions_left -= 1
            self._intrude(self.random.choice((session, ROOT)))

    def _answer(self, session, request):
        allow, fields = self.random.random() < 0.75, {}
        if isinstance(request, ApprovalRequest):
            fields = self.random.choice(({}, {}, {"arguments": '{"n":9}'}, {"always": "call"}))
        elif request.kind == "question" or self.random.random() < 0.5:
            fields = {"text": "fine"}
        self._send(session, Answer, request.id, allow, **fields)

    def _intrude(self, session):
        what = self.random.choice(("steer", "steer", "follow_up", "interrupt", "reject", "cancel", "other"))
        if what == "cancel":
            self._send(session, Cancel)
        elif what != "other":
            self._send(session, Send, Message.user(f"input {self.commands_sent}"), what)
        elif self.random.random() < 0.3:
            self._send(session, Log, CompactionRequested())
        else:
            tool, kind = self.random.choice(self.names), self.random.choice(("joinable", "detached"))
            task = BackgroundStarted(f"task-{self.commands_sent}", tool, kind, tool, '{"n":1}', wakes=True)
            self._send(session, Log, task)

    def _send(self, session, kind, *arguments, **fields):
        self.commands_sent += 1
        command = kind(*arguments, **{"by": "someone", **fields}, id=f"command-{self.commands_sent}")
        self.history.commands[command.id] = command
        for _ in range(self.random.choice((1, 1, 1, 1, 2))):  # An impatient client sends it twice.
            self.cluster.spawn(self._deliver(session, command))

    async def _deliver(self, session, command):
        await _wait(self.random)
        with suppress(RefusedError):
            if seq := await self.cluster.send(session, command):
                self.history.acks.append(Ack(session, command.id, seq))


class _Model:
    id = Workload.id

    def __init__(self, workload, ctx):
        self.workload, self.session = workload, ctx.effect.session

    async def stream(self, request):
        session, cluster = self.session, self.workload.cluster
        cluster.history.model_calls.append(ModelCall(session.id, session.partial.call_seq, request))
        cluster.boundary(session.host.replica, session.id, "before a model call")
        yield TextDelta("Well ")
        await _wait(cluster.random)
        luck = cluster.random.random()
        if luck < 0.08:
            raise ProviderError("no", 400 if luck < 0.02 else 503)
        yield TextDelta("then.")
        cluster.boundary(session.host.replica, session.id, "after a model call")
        yield ModelResponse(Message.assistant("") if luck > 0.96 else self.workload.reply(), Usage(10, 5))


class _Hooks(Middleware):
    async def before_model(self, ctx):
        await _wait(ctx.effect.session.host.cluster.random)
        ctx.remind("Mind the time.")

    async def after_agent(self, ctx, done):
        await _wait(ctx.effect.session.host.cluster.random)


class _Tool(Tool):
    description = ""
    timeout_s = 0.05

    def __init__(self, name):
        self.name, self.parameters = name, {"type": "object"}
        self.retry_safe, self.ask_if_unknown = (
            name in RETRY_SAFE,
            name in ("transfer", NEEDS_QUORUM, "guarded_order"),
        )
        self.resumable = name in orders.ORDERS

    async def execute(self, input, ctx):
        host = ctx.effect.session.host
        cluster, random, session = host.cluster, host.cluster.random, ctx.session_id
        cluster.boundary(host.replica, session, "before a tool")
        run = ToolRun(
            session, ctx.call_id, self.name, input, ctx.idempotency_key, cluster.head(session), ctx.plan.name
        )
        cluster.history.tool_runs.append(run)
        cluster.boundary(host.replica, session, "in a tool")
        result = await self._work(ctx, random)
        cluster.boundary(host.replica, session, "after a tool")
        return result or json.dumps(input)

    async def _work(self, ctx, random):
        kind = random.choice(("joinable", "detached"))
        if self.resumable:
            return await orders.order(ctx)
        if self.name == "stubborn":
            with suppress(asyncio.CancelledError):
                await _wait(random)
            return await asyncio.sleep(random.choice((0.01, 5.0)))
        await _wait(random)
        if self.name == "confirm" and random.random() < 0.3:
            with suppress(TimeoutError):  # It gives up, perhaps just as the answer comes.
                async with asyncio.timeout(random.choice(_WAITS_S)):
                    return await ctx.ask("Quick?")
        elif self.name in ("ask_user", "confirm"):
            return await ctx.ask("Sure?", timeout_s=random.choice((None, 0.03)))
        elif self.name == "spawn":
            return ctx.background.spawn("work", lambda: _wait(random), kind).id
        elif self.name == "export" and not ctx.in_background:
            return ctx.move_to_background("export", kind)
        elif self.name == "delegate":
            return (await ctx.delegate("agent", "help")).text
        return None


_tool = functools.cache(_Tool)


def _wait(random):
    return asyncio.sleep(random.choice(_WAITS_S))
