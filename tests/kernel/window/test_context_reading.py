"""Paging archived text back in."""

import re

import pytest

from perdure.kernel import (
    ContextEngine,
    ImageBlock,
    compaction,
    create_agent,
    default_compactor,
    fake_provider,
    memory_spill_store,
    project_context,
    strict_policy,
    tool_call,
    tool_result_budget_pass,
)
from perdure.storage import PostgresCheckpointer
from tests.support.conversations import GOAL, events_of, request_tokens, result_text, worker

MORE = re.compile(r"\n\[For more: read_spilled ref (\S+) offset (\d+)\]$")


async def read_all(agent, ref, session=None, offset=0):
    """Have the agent's model follow `ref` to its end, and return the text and the last result."""
    pages = []

    def reply(request):
        for result in request.messages[-1].tool_results:
            pages.append(result)
            more = MORE.search(result.content)
            return tool_call("read_spilled", ref=more[1], offset=int(more[2])) if more else "done"
        return tool_call("read_spilled", ref=ref, offset=offset)

    agent.model, agent.max_turns = fake_provider(reply, context_window=8_000), 500
    await agent.send("Read it.", session=session, raises=True)
    assert max(map(request_tokens, agent.model.requests)) <= 8_000
    return "".join(MORE.sub("", page.content) for page in pages), pages[-1]


async def refs_of(agent):
    return project_context(await agent.history()).archive_refs


class SlowStore(memory_spill_store):
    async def put(self, text):
        return super().put(text)

    async def get(self, ref):
        return super().get(ref)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compactor": ContextEngine(archiver=memory_spill_store())},
        {"compactor": ContextEngine(archiver=SlowStore())},
        {"compactor": default_compactor([tool_result_budget_pass(budget_bytes=20_000)]), "window": None},
        {
            "middleware": [
                compaction(default_compactor([tool_result_budget_pass(memory_spill_store(), 70_000)]))
            ]
        },
    ],
)
async def test_a_result_larger_than_the_window_can_be_read_whole_in_pages(options):
    agent = worker(1, chars=80_000, **options)
    await agent.send(GOAL, raises=True)
    assert request_tokens(agent.model.requests[-1]) < 1_000
    [ref] = await refs_of(agent)
    if "window" in options:
        agent.compactor = ContextEngine()
    assert (await read_all(agent, ref))[0] == result_text(1, 80_000)


async def test_pages_of_dense_text_fit_too():
    text = "漢字とかな🙂" * 3_000
    model = fake_provider([tool_call("fetch"), "ok"], context_window=8_000)

    def fetch() -> str:
        return text

    agent = create_agent(model, tools=[fetch])
    await agent.send(GOAL)
    assert (await read_all(agent, (await refs_of(agent))[0]))[0] == text


async def test_archived_turns_can_be_read_after_a_restart_in_a_fork_whose_source_is_gone():
    first = worker(90, chars=1_000)
    await first.send(GOAL)
    ref = (await refs_of(first))[0]
    fork = await first.fork(len(await first.history()))
    await first.checkpointer.delete(first.session_id)

    text, _ = await read_all(worker(0, checkpointer=first.checkpointer), ref, fork)
    steps = [int(step) for step in re.findall(r"tool: result (\d+) x{980,}\n", text)]
    assert len(steps) > 20
    assert steps == list(range(1, len(steps) + 1))


async def test_a_range_pages_through_an_event_larger_than_a_page():
    agent = worker(2, chars=30_000)
    await agent.send(GOAL)
    text, _ = await read_all(agent, "1-5")
    assert result_text(1, 30_000) in text
    assert result_text(2, 30_000) in text


@pytest.mark.parametrize("archiver", [None, memory_spill_store()])
async def test_a_hidden_event_cannot_be_read_back(archiver):
    agent = worker(2, chars=80_000, compactor=ContextEngine(archiver=archiver))
    await agent.send(GOAL)
    ref, seq = (await refs_of(agent))[0], (await events_of(agent, "tool_result"))[0].seq
    await agent.hide(seq)

    for asked in (ref, "3"):
        assert (await read_all(agent, asked))[0] == "[An operator hid this content.]"
    text, _ = await read_all(agent, "1-4")
    assert GOAL in text
    assert "result 1" not in text


@pytest.mark.parametrize("ref", ["", "nonsense", "0", "3-2", "-4", "9999999999", "9" * 5_000, "٣"])
async def test_a_wrong_reference_is_an_error_result(ref):
    agent = worker(1, chars=80_000)
    await agent.send(GOAL)
    text, result = await read_all(agent, ref)
    assert result.is_error
    assert text.startswith("Nothing is archived under ref")


@pytest.mark.parametrize(("offset", "words"), [(-1, "cannot be negative"), (80_000, "past its end")])
async def test_a_wrong_offset_is_an_error_result(offset, words):
    agent = worker(1, chars=80_000)
    await agent.send(GOAL)
    assert words in (await read_all(agent, int((await refs_of(agent))[0]), offset=offset))[0]


async def test_an_archived_image_comes_back():
    image = ImageBlock("image/png", b"png")

    def look() -> ImageBlock:
        return image

    agent = create_agent(fake_provider([*[tool_call("look")] * 5, "ok"], context_window=8_000), tools=[look])
    await agent.send(GOAL)
    assert (await read_all(agent, (await refs_of(agent))[0]))[1].images == (image,)


@pytest.mark.parametrize(("allow", "denied"), [(["work"], True), (["work", "read_spilled"], False)])
async def test_a_strict_policy_has_to_allow_the_tool(allow, denied):
    agent = worker(1, chars=40_000, policy=strict_policy(allow=allow))
    await agent.send(GOAL)
    assert (await read_all(agent, (await refs_of(agent))[0]))[1].is_error == denied


async def test_a_spilled_result_is_read_from_postgres_after_a_restart(database_url):
    async with await PostgresCheckpointer.connect(database_url) as log:
        first = worker(160, chars=300, checkpointer=log, session_id="s")  # Long enough for a snapshot.
        await first.send(GOAL, raises=True)
        view = (await first.state()).view
    async with await PostgresCheckpointer.connect(database_url) as log:
        second = worker(0, checkpointer=log, session_id="s")
        assert project_context(await second.history()).messages == view.messages
        assert (await read_all(second, "3"))[0] == result_text(1, 300)
