"""Checking a session's part of the search index and of the history of requests against its log."""

from perdure.storage.commits.read_marks import head_to_have_read
from perdure.storage.connection.connecting import Connection
from perdure.storage.search.history import History
from perdure.storage.search.indexing import (
    SESSIONS,
    TAKE_TURN,
    UNINDEXED,
    Stretch,
    read_stretches,
    title_lexemes,
)
from perdure.v1.decisions_pb2 import Decision

_STORED = f"""
select head, {UNINDEXED} as is_due,
    coalesce((select seq from perdure.indexed_sessions where session_key = $1), 0) as seq,
    array(select unnest(tsvector_to_array(words)) from perdure.session_words where session_key = $1) as words,
    array(select body from perdure.request_history where session_key = $1 order by seq) as history
from perdure.sessions where key = $1
"""


async def compare_index(connection: Connection, key: int) -> dict[str, tuple[object, object]]:
    """What is stored and what is expected, for as much of the log as is said to have been read."""
    [session], [stored] = await connection.fetch(SESSIONS, [key]), await connection.fetch(_STORED, key)
    last_seq = stored["seq"]
    if not stored["is_due"]:
        last_seq = await head_to_have_read(connection, session["tenant"], key, last_seq, stored["head"])
    stretch = Stretch(session, History(session["id"], session["ancestors"]), 0, 0, follows_calls=True)
    while stretch.last_seq < last_seq:
        stretch.after_seq, stretch.last_seq = stretch.last_seq, last_seq
        await read_stretches(connection, [stretch])
    expected = {*stretch.words, *([] if stored["is_due"] else title_lexemes(session))}
    entries = [entry for _, entry in sorted(stretch.history.entries.items())]
    return {
        "indexed": (stored["seq"], last_seq),
        "words": (len(expected.intersection(stored["words"])), len(expected)),
        "decisions": (list(map(Decision.FromString, stored["history"])), entries),
    }


async def forget_index(connection: Connection, key: int) -> None:
    """Have a session indexed again from its start."""
    await connection.execute(TAKE_TURN)
    for table in ("indexed_sessions", "session_words", "request_history"):
        await connection.execute(f"delete from perdure.{table} where session_key = $1", key)
    await connection.execute("update perdure.sessions set indexed_at = null where key = $1", key)
