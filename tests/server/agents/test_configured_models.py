"""Models, budgets and limits from nothing but a perdure.toml, with a kill in the middle."""

import pytest

from tests.server.sessions.scenarios import play
from tests.support.daemon import agent_table
from tests.support.model_server import Call, Close, Hold, HttpError, Reply, Silence, StreamError, Thinking
from tests.support.shop_fixtures import finished, logged, of_type, pending

WRITE = Call("write_file", {"path": "a.txt", "content": "hi"})


@pytest.mark.system
async def test_models_budgets_and_limits_hold_across_a_kill(own_shop, start_daemon):
    def table(name, **keys):
        return agent_table(own_shop.model, name, tools=["write_file"], **keys)

    tables = [
        table("default"),
        table("anthropic", model="anthropic:scripted"),
        table("responses", model="openai-responses:scripted"),
        table("impatient", idle_timeout_s=1, retries=20),
        table("backed", model="openai:down", fallback="spare"),
        table("queued", model="lmstudio:scripted"),
        table("manager", subagents=["default"], max_subagents=1, max_tokens=50_000),
        table("priced", model="openai:gpt-4o", max_cost_usd=0.1),
        f'[models.spare]\nmodel = "anthropic:spare"\nbase_url = "{own_shop.model.base_url}"',
        "[providers.lmstudio]\nmax_concurrent = 1",
    ]
    own_shop.daemon = start_daemon("\n".join(tables))

    scenarios = [
        signed_reasoning_goes_back_to_its_own_provider_alone("anthropic", then="openai-responses:scripted"),
        signed_reasoning_goes_back_to_its_own_provider_alone("responses", then="anthropic:scripted"),
        broken_streams_are_retried_and_viewers_told_to_drop_their_text,
        a_fallback_answers_for_a_model_that_is_down,
        calls_beyond_a_providers_limit_queue,
        a_subagents_tokens_count_against_the_cap_and_it_against_the_limit,
        a_summarys_cost_counts_against_the_cap,
    ]
    await play(own_shop, scenarios)


def signed_reasoning_goes_back_to_its_own_provider_alone(agent, then):
    async def scenario(shop, client):
        name = shop.script([Thinking("Hm.", "SIGNATURE"), WRITE], "Written.")
        await client.start(name, session=name, agent=agent)
        [request] = await pending(client, name)
        yield
        await client.approve(request.id)
        await finished(client, name)
        await client.reconfigure(name, model=then)
        assert (await client.send("and now?", session=name)).text == "Written."
        _, resumed, switched = shop.requests(name)
        assert (resumed.api, resumed.messages[1].thinking) == (agent, [Thinking("Hm.", "SIGNATURE")])
        assert switched.api != agent and switched.tool_results and b"SIGNATURE" not in switched.raw

    return scenario


async def broken_streams_are_retried_and_viewers_told_to_drop_their_text(shop, client):
    endings = iter([StreamError(), Close(), Silence()])
    name = shop.script(lambda _: ["Half", "way", ending] if (ending := next(endings, None)) else "Whole.")
    shown = ""
    async for event in client.run(name, session=name, agent="impatient"):
        if event.type == "text_delta":
            shown += event.text
        elif event.type == "model_call_end" and event.error:
            shown = ""
    assert shown == event.text == "Whole."
    yield
    assert [entry.message.text for entry in (await client.state(name)).entries] == [name, "Whole."]


async def a_fallback_answers_for_a_model_that_is_down(shop, client):
    def unless_down(reply):
        return lambda request: HttpError(503) if request.model == "down" else reply

    name = shop.script(unless_down(WRITE), unless_down("Written."))
    await client.start(name, session=name, agent="backed")
    [request] = await pending(client, name)
    yield
    await client.approve(request.id)
    log = await finished(client, name)
    assert [end.model for end in of_type(log, "model_call_end")] == ["anthropic:spare"] * 2
    assert (log[-1].text, log[-1].usage.cost_usd) == ("Written.", None)


async def calls_beyond_a_providers_limit_queue(shop, client):
    hold = Hold()
    names = [shop.script(Reply(hold, "Done.")) for _ in range(2)]
    for name in names:
        await client.start(name, session=name, agent="queued")
        await logged(client, name, "model_call_start")
    await hold.reached()
    yield
    for name in names:
        await logged(client, name, "model_call_start", 2)
    await hold.reached(times=2)
    assert (await client.send(shop.script("Not held up."))).text == "Not held up."
    assert hold.arrivals == 2  # One before the kill, and one after.
    hold.release()
    assert [(await finished(client, name))[-1].text for name in names] == ["Done.", "Done."]


async def a_subagents_tokens_count_against_the_cap_and_it_against_the_limit(shop, client):
    child = shop.script(Reply("Costly.", input_tokens=60_000))
    delegate = Call("subagent", {"agent": "default", "prompt": child})
    name = shop.script(delegate, delegate, "Done.")
    await client.start(name, session=name, agent="manager")
    [request] = await pending(client, name)
    assert (request.kind, request.session, len(shop.requests(name))) == ("budget", name, 1)
    yield
    await client.approve(request.id)
    log = await finished(client, name)
    first, second = of_type(log, "tool_result")
    assert first.content == "Costly." and "max_subagents" in second.content
    assert log[-1].usage == (await client.session(name)).usage
    assert log[-1].usage.input_tokens > 60_000


async def a_summarys_cost_counts_against_the_cap(shop, client):
    name = shop.script("A long answer. " * 50)
    for text in [name, *(f"question {number}" for number in range(6))]:
        await client.send(text, session=name, agent="priced")
    assert 0 < (await client.session(name)).usage.cost_usd < 0.1
    with shop.replying("keep it brief", Reply("THE SUMMARY", input_tokens=100_000)):
        await client.compact(name, "keep it brief")
        await logged(client, name, "compaction")
    yield
    await client.start("and now?", session=name)
    [request] = await pending(client, name)
    assert request.kind == "budget" and "max_cost_usd" in request.event.prompt
    await client.deny(request.id)
    assert (await finished(client, name))[-1].reason == "aborted"
