"""An agent for tests, which checks after every run more than the test asks."""

import asyncio
import contextlib

from perdure.kernel import Agent, Done, Middleware, fake_provider, fold_events, memory_checkpointer
from perdure.kernel.events import Event


def assert_calls_have_results(messages):
    """Each call is followed at once by exactly one result, in order, and no id is used twice."""
    due, seen = [], set()
    for message in messages:
        if due:
            assert [result.call_id for result in message.tool_results] == [due.pop(0)]
            continue
        assert not message.tool_results, f"{message} answers no call"
        due = [call.id for call in message.tool_calls]
        assert len(seen | set(due)) == len(seen) + len(due), f"an id in {due} was used before"
        seen.update(due)
    assert not due, f"{due} have no result"


class _Auditor(Middleware):
    def __init__(self):
        self.requests, self.sessions = [], {}

    async def wrap_model_call(self, ctx, next):
        self.requests.append(ctx.request)
        self.sessions[ctx.session_id] = ctx.effect.session
        return await next()


class CheckedAgent(Agent):
    """After each run: the log has no gaps and folds to the live state, the caller saw just what the log
    holds, and every call in every request had exactly one result.
    """

    def __post_init__(self):
        self._auditor = _Auditor()
        self.middleware = [*self.middleware, self._auditor]
        super().__post_init__()

    async def run(self, input=None, *, session=None, **options):
        seen = []
        async with contextlib.aclosing(super().run(input, session=session, **options)) as events:
            async for event in events:
                if isinstance(event, Event):
                    seen.append(event)
                yield event
        log = await self._audit(session)
        if seen:
            assert seen == log[seen[0].seq - 1 : seen[-1].seq]
            assert isinstance(seen[-1], Done)

    async def send(self, input, *, session=None, **options):
        result = await super().send(input, session=session, **options)
        await self._audit(session)
        return result

    async def events(self, input=None, **options):
        """Run to a stop, and return all that it yields."""
        return [event async for event in self.run(input, **options)]

    async def logged(self, kind, session=None):
        """The log's events of one type."""
        return [event for event in await self.history(session) if event.type == kind]

    async def _audit(self, session):
        log = list(await self.history(session))
        assert [event.seq for event in log] == list(range(1, len(log) + 1))
        live = self._auditor.sessions.pop(session or self.session_id, None)
        if live and live.state.seq == live.journal.head <= len(log):
            assert live.state == fold_events(log, live.state.seq)
        while self._auditor.requests:
            assert_calls_have_results(self._auditor.requests.pop().messages)
        return log


def scripted(*replies, **parts):
    """A checked agent whose model gives `replies` in order."""
    return CheckedAgent(fake_provider(replies), **parts)


def results(request):
    """The content of each tool result in a request."""
    return [result.content for message in request.messages for result in message.tool_results]


def texts(request):
    """The text of each message in a request that has any."""
    return [message.text for message in request.messages if message.text]


async def crashed_after(agent, kind, nth=1):
    """A copy of the agent's log as a crash would have left it, just after its nth event of a type."""
    log = await agent.history()
    last = [event for event in log if event.type == kind][nth - 1]
    copy = memory_checkpointer()
    await copy.append(agent.session_id, log[: last.seq])
    return {"checkpointer": copy, "session_id": agent.session_id}


async def forever(*_):
    await asyncio.Event().wait()
