"""A command that reaches a session which is behind its log is judged on the whole log."""

import asyncio

import pytest

from perdure.kernel import (
    Message,
    RefusedError,
    ToolCall,
    create_agent,
    events as e,
    fake_provider,
    memory_checkpointer,
    policy,
)
from perdure.kernel.core.commands import Answer, Cancel
from perdure.kernel.library.local_host import LocalHost, LocalSessions
from perdure.kernel.runtime.session import Session


def refund(amount: int) -> str:
    return "Refunded."


async def behind(events):
    """A session that was opened before `events` were logged, while a read for someone else is under way."""
    log, rules = memory_checkpointer(), policy(ask="refund")
    host = LocalHost(
        LocalSessions(lambda: log, create_agent(fake_provider([]), tools=[refund], policy=rules).plan)
    )
    session = host.session = await Session.open("s", log, host)
    await log.append("s", events, 0)
    reading, read = asyncio.Event(), log.read

    async def slow_read(*arguments):
        reading.set()
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return await read(*arguments)

    log.read = slow_read
    session.journal.catch_up_soon()
    await reading.wait()
    return session


async def test_a_command_that_seemed_to_change_nothing_applies():
    session = await behind([e.RunStart(1)])
    assert await session.commands.submit(Cancel()) == 2


async def test_an_edit_is_checked_though_its_request_was_not_yet_known():
    call = ToolCall("refund", '{"amount": 1}', "call00001")
    asked = e.ApprovalRequest("s.1", call.id, call.name, call.arguments)
    session = await behind(
        [e.RunStart(1), e.TurnStart(1), e.MessageEvent(Message.assistant(call), "model"), asked]
    )
    with pytest.raises(RefusedError, match="the edit was refused"):
        await session.commands.submit(Answer("s.1", True, arguments='{"amount": "all"}'))
