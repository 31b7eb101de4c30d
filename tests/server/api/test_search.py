"""Searches and the record, through a daemon. Each finds at once what was done just before."""

import time
from contextlib import aclosing

import asyncpg
import pytest

from perdure.kernel import ApprovalRequest, RefusedError, Requirement, Vote, Voter
from perdure.storage import PostgresCheckpointer
from perdure.storage.search.indexing import TAKE_TURN
from tests.support.daemon import eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, pending


async def test_the_record_has_the_call_as_asked_and_as_run_and_goes_with_its_session(shop, client):
    began = time.time()
    name = shop.script(Call("refund", {"amount": 300, "order": 7, "token": "swordfish"}), "Paid in guilders.")
    await client.start(name, session=name)
    [request] = await pending(client, name)
    assert await client.approvals(search=f"{name} 300", tool="refund", asked_after=began) == [request]
    assert await client.approvals(search="swordfish") == await client.decisions(session=name) == []

    await client.approve(request.id, input=request.input | {"amount": 3})
    log = await finished(client, name)
    fork = (await client.fork(name, log[-1].seq)).session

    [entry] = await client.decisions(search=name, by="Admin", since=began)
    assert (entry.id, entry.agent, entry.decision, entry.outcome) == (
        request.id,
        "default",
        "allow",
        "completed",
    )
    assert entry.input == {"amount": 300, "order": 7, "token": "[redacted]"}
    assert entry.input_as_run == entry.input | {"amount": 3}
    assert [(vote.by, vote.time) for vote in entry.votes] == [("admin", entry.decided_at)]
    assert log[entry.ended_seq - 1].content == "refunded 3"
    found = await client.sessions(search=f"GUILDERS {name}")
    assert [(it.id, it.forked_from) for it in found] == [(fork, name), (name, "")]

    await client.delete(name)
    assert await client.decisions(search=name) == []
    assert [it.id for it in await client.sessions(search=f"guilders {name}")] == [fork]


async def test_bad_filters_are_refused_by_name(client):
    for call, filters, problem in [
        (client.decisions, {"decision": "approved"}, "decision is one of 'allow'"),
        (client.decisions, {"since": float("nan")}, "since is Unix time"),
        (client.decisions_page, {"page_token": "junk"}, "page token"),
        (client.approvals, {"asked_before": -1}, "asked_before is Unix time"),
        (client.approvals_page, {"page_token": "~junk", "answerable_first": True}, "page token"),
        (client.approvals, {"search": "a" * 1001}, "search has 1001"),
    ]:
        with pytest.raises(RefusedError, match=problem):
            await call(**filters)


@pytest.mark.system
async def test_nothing_passes_for_complete_while_the_indexer_is_held_up(shop, client):
    holder = await asyncpg.connect(shop.database_url)
    try:
        await holder.execute(f"begin; {TAKE_TURN}")
        name = shop.script(Call("refund", {"amount": 1}), "Done.")
        await client.start(name, session=name)
        [request] = await pending(client, name)
        await client.deny(request.id)
        await finished(client, name)
        assert (await client.decisions_page()).incomplete
        page = await client.sessions_page(search=name)
        assert (page.items[0].id, page.incomplete) == (name, True)
        for call in (client.decisions, client.approvals):
            with pytest.raises(RefusedError, match="still reading"):
                await call(search=name)
    finally:
        await holder.close()

    async def record():
        page = await client.decisions_page(session=name)
        return not page.incomplete and page.items

    assert [entry.outcome for entry in await eventually(record)] == ["denied"]


async def test_a_watcher_of_the_inbox_hears_of_a_vote(shop, client):
    needed = Requirement("large", quorum=2)
    voted = needed.counting(Voter("ann"))
    name = shop.script("Unused.")
    async with await PostgresCheckpointer.connect(shop.database_url) as log:
        await log.append(name, [ApprovalRequest(f"{name}.1", "c", "refund", "{}", requirements=(needed,))])
        async with aclosing(client.watch_approvals(session=name)) as changes:
            assert (await anext(changes)).opened[0].requirements == (needed,)
            await log.append(name, [Vote(f"{name}.1", "c", (), (voted,), by="ann")])
            change = await anext(changes)
    assert (change.opened, change.updated[0].requirements) == ((), (voted,))
    assert list(change.pending.values()) == list(change.updated) == await client.approvals(session=name)
    await client.delete(name)
