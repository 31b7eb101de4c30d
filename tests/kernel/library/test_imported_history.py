"""What a history must be like, and what the model is then sent."""

import pytest

from perdure.kernel import (
    Agent,
    DocumentBlock,
    ImageBlock,
    Message,
    RefusedError,
    ToolCall,
    ToolResultBlock,
    fake_provider,
    memory_store,
)

HI = Message.user("hi")


def asks(*ids, arguments="{}"):
    return Message.assistant(*[ToolCall("pay", arguments, id) for id in ids])


def answers(*ids):
    return Message("tool", [ToolResultBlock(id, f"result of {id}") for id in ids])


async def test_results_follow_their_calls_in_order_under_ids_that_are_unique():
    paid = []

    def pay() -> None:
        paid.append(1)

    agent = Agent(model := fake_provider(["Done."]), tools=[pay])
    history = [HI, asks("a", "b"), answers("b", "a"), asks("a"), answers("a")]
    session = await agent.create_session(history=history)
    with pytest.raises(RefusedError, match="no run to resume"):
        await agent.resume(session)
    await agent.send("Go on.", session=session)

    sent = model.requests[0].messages
    assert [it.role for it in sent] == ["user", "assistant", "tool", "tool", "assistant", "tool", "user"]
    assert [(it.call_id, it.content) for message in sent for it in message.tool_results] == [
        ("call00001", "result of a"),
        ("call00002", "result of b"),
        ("call00003", "result of a"),
    ]
    assert paid == []


async def test_a_fork_or_a_rewind_among_the_results_leaves_no_call_without_one():
    agent = Agent(fake_provider([]))
    session = await agent.create_session(history=[HI, asks("a", "b"), answers("a", "b")])
    first_result = next(it for it in await agent.history(session) if getattr(it, "origin", "") == "tool")

    fork = await agent.fork(first_result.seq, session=session)
    await agent.rewind(first_result.seq, session=session)

    for each in (fork, session):
        messages = (await agent.state(session=each)).view.messages
        results = [(it.call_id, it.is_error) for message in messages for it in message.tool_results]
        assert results == [("call00001", False), ("call00002", True)]


async def test_a_store_has_the_history_at_once_and_a_document_gets_no_path():
    agent = Agent(fake_provider([]), store=(store := memory_store()))
    session = await agent.create_session(history=[Message.user(DocumentBlock("../a.txt", b"a", path="x"))])
    [[document]] = [message.content for message in await store.load(session)]
    assert (document.name, document.path) == ("a.txt", "")


@pytest.mark.parametrize(
    ("history", "problem"),
    [
        ("hi", "a list of messages, not a str"),
        (["hi"], r"history\[0\]: it must be a Message"),
        ([{"role": "system", "content": "Be kind."}], "belongs to the agent"),
        ([{"role": "user", "content": " "}], "it is empty"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "content must be text"),
        ([{"role": "assistant", "content": "a", "function_call": {"name": "f"}}], "cannot be imported"),
        ([{"role": "assistant", "tool_calls": [{"id": "a"}]}], "needs an id, and a function"),
        ([{"role": "tool", "content": "a"}], "needs a tool_call_id"),
        ([Message.user(ToolCall("pay"))], "cannot have a ToolCall"),
        ([Message.user(ImageBlock("image/png", b"<svg/>"))], "must be a PNG"),
        ([HI, asks("a")], r"history\[1\]: its call 'a' has no result"),
        ([HI, asks("a", "b"), answers("a"), HI, answers("b")], "'b' has no result"),
        ([HI, asks("a", "a"), answers("a", "a")], "the same id"),
        ([HI, asks("a"), answers("a", "a")], r"history\[2\]: no call 'a' is waiting"),
        ([HI, answers("a")], "has no call"),
        ([HI, asks("a", arguments="[1]"), answers("a")], "no JSON object"),
        ([HI] * 10_001, "at most 10000"),
    ],
)
async def test_a_bad_history_is_refused_with_its_place(history, problem):
    agent = Agent(fake_provider([]))
    with pytest.raises(RefusedError, match=problem):
        await agent.create_session("s", history=history)
    assert await agent.history("s") == []
