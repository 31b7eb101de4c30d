"""Finding a session by its words, and how the index follows the logs."""

import asyncio

import asyncpg
import pytest

from perdure.kernel import Message, RefusedError, events as e
from perdure.storage import Database, PostgresCheckpointer, check_projections, rebuild_projections
from perdure.storage.erasure import erase
from perdure.storage.queries.listings import get_session, list_sessions
from perdure.storage.search import indexing
from perdure.storage.search.indexing import index_all
from tests.support.storage_fixtures import owned_lease, until

TABLES = ("indexed_sessions", "session_words", "request_history")
DUE = f"select id from perdure.sessions where {indexing.UNINDEXED}"
BLOCKED = "select from pg_stat_activity where wait_event_type = 'Lock' and datname = current_database()"


def said(text):
    return e.MessageEvent(Message.user(text), "user")


def replied(text):
    return e.MessageEvent(Message.assistant(text))


async def found(db, search, tenant="default", **filters):
    return [session.id for session in (await list_sessions(db, tenant, search=search, **filters)).items]


async def row_counts(sql):
    return [await sql.fetchval(f"select count(*) from perdure.{table}") for table in TABLES]


async def test_words_match_in_any_message_order_case_and_script(log, db, either_plan):
    await log.append("a", [said("Hello"), replied("Hi"), said("where is my parcel?"), replied("In ZÜRICH.")])
    await log.append(
        "b", [said("Hi"), e.Steer(Message.user("ПОСЫЛКА order-4711, ann@shop.example 荷物はどこ"))]
    )
    await log.append("c", [said("Refund 100% of it"), replied("The parcels' o'clock \\ van\0came")])
    await PostgresCheckpointer(db, "other").append("a", [said("Hi"), said("parcel elsewhere")])
    await index_all(db)
    expected = {
        **dict.fromkeys(("parcel where", "hello zurich", "Zürich PARCEL", "ｐａｒｃｅｌ where"), "a"),
        **dict.fromkeys(("посылка", "4711", "order-4711", "ann@shop.example", "荷物", "どこ", "こ"), "b"),
        **dict.fromkeys(("fund 10", "%", "0% o", "o'clock", "came\0van", "van \\", "van & !came:*"), "c"),
        **dict.fromkeys(("471", "parcel nowhere", "elsewhere", "物荷", "'", "\\", "tenant", "?!"), ""),
        "parcel": "ca",
    }
    assert {search: "".join(await found(db, search)) for search in expected} == expected
    assert await found(db, "parcel", "other") == ["a"]
    token = (await list_sessions(db, "default", search="parcel", page_size=1)).next_page_token
    assert await found(db, "parcel", page_token=token) == ["a"]
    with pytest.raises(RefusedError, match="64 words"):
        await found(db, " ".join(map(str, range(65))))


async def test_huge_and_odd_text_is_indexed_and_holds_nothing_up(log, db, storage_sql, either_plan):
    many = " ".join(f"w{number}" for number in range(45_000))
    await log.append("long", [said("Hi"), said(f"first {many} last"), replied("x" * 1_200_000 + " beyond")])
    await log.append("odd", [said("\0\ud800\n" + "\ufdfa" * 3_000), said("𝔘" * 5_000), replied("afterwards")])
    await log.append("damaged", [said("Hi"), said("lost"), said("survives")])
    await storage_sql.execute("""
        alter table perdure.events disable trigger append_only;
        update perdure.events set body = '\\xff' where position('lost' in body) > 0""")
    await index_all(db)
    await log.append("long", [said("later")])
    await index_all(db)
    assert await found(db, "last later w20000 first") == await found(db, "x" * 40) == ["long"]
    assert await found(db, "beyond") == await found(db, "last afterwards") == []
    assert await found(db, "afterwards") + await found(db, "survives") == ["odd", "damaged"]
    assert await storage_sql.fetchval("select max(length(words)) from perdure.session_words") <= 2_002
    assert not await storage_sql.fetch(DUE)


async def test_a_session_that_takes_steps_is_followed_until_it_rests(db, start_replica, storage_sql):
    lease = await owned_lease(await start_replica())
    await lease.append("s", [e.RunStart(1), said("Hi")], 1)
    await index_all(db)
    version = await storage_sql.fetchval("select xmin::text from perdure.sessions")
    await index_all(db)
    assert await storage_sql.fetchval("select xmin::text from perdure.sessions") == version
    await lease.append("s", [replied("midway")], 3)
    assert await found(db, "midway") == [], "the append itself indexes nothing"
    await index_all(db)
    assert await found(db, "midway") == ["s"]


async def test_replicas_that_index_at_once_store_each_stretch_once(log, db, database_url, monkeypatch):
    monkeypatch.setattr(indexing, "_EVENTS_AT_ONCE", 3)

    async def talk(session):
        for number in range(8):
            ask = e.ApprovalRequest(f"{session}.{number}", f"c{number}", "refund", "{}")
            await log.append(session, [said(f"word{number}"), ask])
            await log.append(session, [e.ApprovalResolved(ask.id, ask.call_id, "deny", by="ann")])

    async def keep_indexing():
        async with await Database.connect(database_url) as replica:
            while not talking.done():
                await index_all(replica)
            await index_all(replica)

    talking = asyncio.gather(*(talk(f"s{number}") for number in range(10)))
    await asyncio.gather(talking, keep_indexing(), keep_indexing(), keep_indexing())
    assert len(await found(db, "word0 word7")) == 10
    assert await db.fetch("select count(*) from perdure.request_history where decided") == [(80,)]
    assert await check_projections(db) == []


async def test_a_session_erased_after_it_was_read_is_not_stored(log, db, storage_sql, monkeypatch):
    read = indexing.read_stretches

    async def read_then_erase(*arguments):
        await read(*arguments)
        await erase(db, "default", "gone")
        monkeypatch.undo()

    await log.append("gone", [said("secret"), e.ApprovalRequest("gone.2", "c", "refund", "{}")])
    monkeypatch.setattr(indexing, "read_stretches", read_then_erase)
    await index_all(db)
    assert await row_counts(storage_sql) == [0, 0, 0]


async def test_an_erasure_waits_for_words_that_are_being_stored_and_takes_them(
    log, db, storage_sql, database_url
):
    await log.append("gone", [said("secret"), e.ApprovalRequest("gone.2", "c", "refund", "{}")])
    holder = await asyncpg.connect(database_url)
    await holder.execute("begin; lock table perdure.request_history in share mode")
    storing = asyncio.create_task(index_all(db))
    await until(lambda: storage_sql.fetch(BLOCKED))
    erasing = asyncio.create_task(erase(db, "default", "gone"))
    await until(lambda: storage_sql.fetch(f"{BLOCKED} offset 1"))
    await log.append("other", [said("Appends go on.")])
    await holder.close()
    await asyncio.gather(storing, erasing)
    assert await row_counts(storage_sql) == [0, 0, 0]


@pytest.mark.parametrize("table", TABLES)
async def test_a_lost_table_is_noticed_and_rebuilt(log, db, storage_sql, table):
    await log.append("s", [said("Hi"), said("parcel"), e.ApprovalRequest("s.3", "c", "refund", "{}")])
    await index_all(db)
    counts = await row_counts(storage_sql)
    await storage_sql.execute(f"delete from perdure.{table}")
    assert await check_projections(db) == await rebuild_projections(db) != []
    assert (await row_counts(storage_sql), await found(db, "parcel")) == (counts, ["s"])


async def test_failed_and_cancelled_sessions_are_listed_apart_and_a_fork_names_its_source(log, db):
    for reason in ("error", "aborted", "stop"):
        await log.append(reason, [e.RunStart(1), e.Done(reason)])
    await log.append("retried", [e.RunStart(1), e.Done("error"), e.RunStart(2)])
    await log.append("fork", [*await log.read("error"), e.Forked("error", 2)])
    assert await found(db, "", status="failed") == ["error"]
    assert await found(db, "", status="cancelled") == ["aborted"]
    fork = await get_session(db, "default", "fork")
    assert (fork.forked_from, fork.forked_at_seq) == ("error", 2)
