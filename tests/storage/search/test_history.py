"""The history of requests: the record of decisions, and finding those that still wait."""

import json
from dataclasses import replace

import pytest

from perdure.kernel import Escalation, Requirement, Voter, events as e
from perdure.storage import Database, check_projections
from perdure.storage.erasure import erase
from perdure.storage.queries.decisions import DecisionFilter, list_decisions
from perdure.storage.queries.requests import Reader, RequestFilter, pending_requests
from perdure.storage.search.indexing import index_all
from perdure.v1.decisions_pb2 import Decision


def ask(id, tool="refund", call="c", time=0.0, **input):
    return e.ApprovalRequest(id, call, tool, json.dumps(input), time=time)


def close(id, decision="allow", by="ann", call="c", **fields):
    return e.ApprovalResolved(id, call, decision, by=by, **fields)


def result(status="completed", call="c"):
    return e.ToolResult(call, "refund", "4111 1111 1111 1111", status)


async def decided(db, **filters):
    await index_all(db)
    return list(
        map(Decision.FromString, (await list_decisions(db, "default", DecisionFilter(**filters))).items)
    )


async def all_pages(read):
    pages, token = [], ""
    while True:
        items, token = await read(token)
        pages.append(items)
        if not token:
            return pages


START, TASK = e.ToolCallStart("c"), e.BackgroundStarted("t", "refund", tool="refund", call_id="c")
UNKNOWN = e.InputRequest("s.2", "It may have run.", "unknown_outcome", call_id="c", tool="refund")
ENDINGS = {
    "not begun": ([close("s.1")], [("pending", False)]),
    "running": ([close("s.1"), START, result(call="another")], [("running", True)]),
    "failed": ([close("s.1"), START, result("failed")], [("failed", True)]),
    "refused by a later rule": ([close("s.1"), result("denied")], [("denied", False)]),
    "withdrawn": ([close("s.1", "withdrawn"), result("cancelled")], [("cancelled", False)]),
    "asked again": (
        [close("s.1"), ask("s.2"), close("s.2"), START, result()],
        [("completed", True), ("asked_again", False)],
    ),
    "moved to the background": (
        [close("s.1"), START, TASK, result(), e.BackgroundCompleted("t", "refund", "", "failed")],
        [("failed", True)],
    ),
    "run again": (
        [close("s.1"), START, UNKNOWN, e.InputResolved("s.2", "allow", call_id="c"), START, result()],
        [("completed", True), ("unknown", True)],
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_the_record_says_how_the_call_ended_however_the_log_is_read(log, db, ending):
    events, expected = ENDINGS[ending]
    await log.append("at-once", [ask("s.1"), *events])
    for event in [ask("s.1"), *events]:
        await log.append("one-by-one", [event])
        await index_all(db)
    for session in ("at-once", "one-by-one"):
        assert [(it.outcome, it.ran) for it in await decided(db, session=session)] == expected
    assert await check_projections(db) == []


async def test_the_record_and_its_words_hold_no_secret(log, db):
    old_edit = '{"amount": 3, "card": "5500 0000", "password": "swordfish", "note": "kept"}'
    await log.append("s", [ask("s.1", amount=300, card="[redacted]", note="kept")])
    await log.append("s", [close("s.1", arguments=old_edit), START, result(), ask("s.2", call="d")])
    await log.append("s", [close("s.2", "deny", call="d", reason="use password=hunter2")])
    denied, edited = await decided(db)
    assert denied.reason == "use password=[redacted]"
    masked = {"amount": 3, "card": "[redacted]", "password": "[redacted]", "note": "kept"}
    assert json.loads(edited.edited_arguments) == masked
    for secret in ("5500", "swordfish", "hunter2", "4111"):
        assert secret not in f"{edited}{denied}" and await decided(db, search=secret) == []


async def test_a_fork_counts_only_its_own_decisions_and_erasure_takes_them(log, db):
    await log.append("s", [e.SessionCreated("shop"), ask("s.1"), close("s.1"), ask("s.2", call="d")])
    await log.append("fork", [*await log.read("s"), e.Forked("s", 4), ask("fork.1"), close("fork.1")])
    assert [(it.id, it.agent) for it in await decided(db)] == [("fork.1", "shop"), ("s.1", "shop")]
    await erase(db, "default", "s")
    assert [it.id for it in await decided(db)] == ["fork.1"]


async def test_decisions_are_filtered_and_paged(log, db, either_plan):
    await log.append(
        "a", [e.SessionCreated("shop"), ask("a.1", note="broken\nlid"), close("a.1", time=100.0)]
    )
    await log.append("b", [e.SessionCreated("bank", ("a",), ("shop",)), ask("b.1", "wire", amount=70)])
    await log.append("b", [close("b.1", "deny", "Bo", reason="Looks like fraud", time=200.0)])
    await log.append(
        "c", [ask("c.1", note="lid"), close("c.1", "expired", "", time=200.0), ask("c.2", note="lid")]
    )
    expected = [
        ({}, "cba"),
        ({"search": "lid"}, "ca"),
        ({"search": "LID broken"}, "a"),
        ({"search": "fraud 70 bo"}, "b"),
        ({"search": "%"}, ""),
        ({"by": "bO"}, "b"),
        ({"by": "b"}, ""),
        ({"agent": "shop"}, "ba"),
        ({"agent": "bank", "tool": "wire"}, "b"),
        ({"session": "a"}, "ba"),
        ({"decision": "expired"}, "c"),
        ({"since": 200, "search": "lid"}, "c"),
        ({"until": 200}, "a"),
    ]
    assert [(it, "".join(each.session for each in await decided(db, **it))) for it, _ in expected] == expected
    pages = await all_pages(lambda token: list_decisions(db, "default", DecisionFilter(), 1, token))
    assert [Decision.FromString(body).id for [body] in pages] == ["c.1", "b.1", "a.1"]
    assert (await list_decisions(db, "other", DecisionFilter(search="lid"))).items == []


async def test_a_page_of_large_decisions_ends_early_and_a_preview_says_so(log, db):
    for number in range(7):
        size = 300_000 if number == 6 else 250_000
        await log.append("s", [ask(f"s.{number}", text="x" * size), close(f"s.{number}")])
    await index_all(db)
    pages = await all_pages(lambda token: list_decisions(db, "default", DecisionFilter(), 50, token))
    assert [[Decision.FromString(body).shortened for body in page] for page in pages] == [
        [True, *[False] * 5],
        [False],
    ]


async def test_a_huge_edit_is_cut_short_and_is_still_json(log, db):
    edit = json.dumps({"text": "x" * 200_000})
    await log.append("s", [ask("s.1"), close("s.1", arguments=edit, shown=edit)])
    [entry] = await decided(db)
    assert entry.shortened and json.loads(entry.edited_arguments)["text"].endswith("x…")


async def test_waiting_requests_are_found_by_agent_tool_words_and_age(log, db, either_plan):
    async def waiting(**filters):
        return "".join(
            it.session for it in (await pending_requests(db, "default", RequestFilter(**filters))).items
        )

    await log.append("a", [e.SessionCreated("shop"), ask("a.1", time=100.0, note="broken lid")])
    await log.append("b", [e.SessionCreated("bank"), ask("b.1", "wire", time=200.0, order=4711)])
    await log.append("c", [e.InputRequest("c.1", "Which lid?", time=300.0)])
    assert await waiting(agent="bank") == "b", "this filter needs no index"
    await index_all(db)
    assert [await waiting(search=text) for text in ("lid", "lid broken", "4711", "?")] == ["ac", "a", "b", ""]
    assert [await waiting(tool="wire"), await waiting(tool="wir"), await waiting(agent="shop")] == [
        "b",
        "",
        "a",
    ]
    assert [await waiting(asked_after=200), await waiting(asked_before=200, search="lid")] == ["bc", "a"]
    await log.append("a", [e.Reconfigured("bank")])
    await index_all(db)
    assert await waiting(agent="bank") == "ab"


@pytest.mark.parametrize("size", [1, 2, 3])
async def test_what_the_reader_can_answer_comes_first_and_paging_reaches_the_rest(log, db, either_plan, size):
    for number in range(5):
        id = f"{number}.1"
        await log.append(str(number), [e.InputRequest(id, "Which?") if number % 2 else ask(id)])
    await index_all(db)
    await log.append("5", [e.InputRequest("5.1", "Not indexed yet")])
    reader = Reader("ann", (), approves=False)
    pages = await all_pages(
        lambda token: pending_requests(db, "default", RequestFilter(), size, token, reader)
    )
    assert "".join(it.session for page in pages for it in page) == "130245"
    assert {len(page) for page in pages} == {size}


async def test_votes_and_escalations_move_a_request_between_inboxes_and_reach_the_record(log, db):
    async def first_for():
        await index_all(db)
        readers = [
            Reader(*it, approves=True)
            for it in (("ann", ("finance",)), ("bo", ("finance",)), ("cy", ("boss",)))
        ]
        pages = [await pending_requests(db, "default", reader=reader) for reader in readers]
        return [it.name for it, page in zip(readers, pages, strict=True) if page.items[0].id == "s.2"], pages[
            0
        ].items

    needed = Requirement("large", ("finance",), 2, (Escalation(60, ("boss",)),))
    voted = needed.counting(Voter("Ann", ("finance",)))
    escalated = replace(voted, escalated=1)
    nobody = replace(ask("s.1", call="d"), requirements=(Requirement("odd", ("legal",)),))
    await log.append("s", [nobody, replace(ask("s.2"), requirements=(needed,))])
    assert (await first_for())[0] == ["ann", "bo"]
    await log.append("s", [e.Vote("s.2", "c", ("finance",), (voted,), by="Ann")])
    assert (await first_for())[0] == ["bo"]
    await log.append("s", [e.Escalated("s.2", "c", "large", ("boss",), (escalated,))])
    names, listed = await first_for()
    assert (names, [it.requirements for it in listed]) == (["bo", "cy"], [None, (escalated,)])

    await log.append("s", [close("s.2", "deny", "cy", groups=("boss",))])
    [entry] = await decided(db, by="ann")
    votes = [(vote.by, *vote.groups, vote.decision) for vote in entry.votes]
    assert (votes, entry.escalations[0].to) == (
        [("Ann", "finance", "allow"), ("cy", "boss", "deny")],
        ["boss"],
    )


async def test_a_new_connection_lists_a_request_that_has_a_vote(log, database_url):
    voted = (needed := Requirement("large", quorum=2)).counting(Voter("ann"))
    await log.append("s", [replace(ask("s.1"), requirements=(needed,)), e.Vote("s.1", "c", (), (voted,))])
    async with await Database.connect(database_url) as fresh:
        [request] = (await pending_requests(fresh, "default")).items
    assert request.requirements == (voted,)
