"""The search index, the history of requests, and which sessions are forks.

Every session begins unindexed, so daemons fill the new tables from the logs while they serve.
"""

import logging

from alembic import op
from google.protobuf.message import DecodeError
from sqlalchemy import text

from perdure.v1.events_pb2 import Event

revision = "0005"
down_revision = "0004"

_OF_SESSION = "session_key bigint not null references perdure.sessions (key) on delete cascade"
# Every search reads all of the pending list, so it is kept short.
_GIN = "using gin (words) with (gin_pending_list_limit = 256)"

_STATEMENTS = [
    """
    alter table perdure.sessions
        add column indexed_at timestamptz,  -- What `active_at` was when the log was last read to its end.
        add column forked_from text not null default '',
        add column forked_at_seq integer not null default 0
    """,
    """
    create index sessions_unindexed on perdure.sessions (active_at, key)
    where indexed_at is distinct from active_at
    """,
    """
    create index sessions_ended_badly on perdure.sessions (tenant, stop_reason, active_at, key)
    where active_at > '-infinity' and status = 'idle' and stop_reason in ('error', 'aborted')
    """,
    f"""
    create table perdure.indexed_sessions (
        {_OF_SESSION} primary key,
        seq integer not null,                -- The last event that has been read.
        agent text not null                  -- The session's agent at that event.
    ) with (fillfactor = 80)
    """,
    f"""
    create table perdure.session_words (
        {_OF_SESSION},
        part integer not null,
        words tsvector not null,
        primary key (session_key, part)
    )
    """,
    f"create index session_words_search on perdure.session_words {_GIN}",
    f"""
    create table perdure.request_history (
        {_OF_SESSION},
        decided_at timestamptz,
        seq integer not null,
        unfinished boolean not null,         -- It is open, or its call has no result yet.
        decided boolean not null generated always as (decided_at is not null) stored,
        tenant text not null,
        words tsvector not null,
        body bytea not null,                 -- A perdure.v1.Decision.
        primary key (session_key, seq)
    )
    """,
    f"create index request_history_search on perdure.request_history {_GIN}",
    "create index request_history_unfinished on perdure.request_history (session_key) where unfinished",
    """
    create index request_history_latest on perdure.request_history (tenant, decided_at, session_key, seq)
    where decided
    """,
]
# A fork was created later than its first event, which spares reading the other logs.
_FORKS = """
select s.key, fork.body from perdure.sessions s, lateral (
    select body from perdure.events
    where (tenant, session_key) = (s.tenant, s.key) and kind = 'forked' and s.created_at <> (
        select time from perdure.events where (tenant, session_key, seq) = (s.tenant, s.key, 1))
    order by seq desc limit 1) fork
"""
_SET_SOURCE = "update perdure.sessions set forked_from = :source, forked_at_seq = :seq where key = :key"


def upgrade() -> None:
    for statement in _STATEMENTS:
        op.execute(statement)
    connection, forks = op.get_bind(), []
    for key, body in connection.execute(text(_FORKS)):
        try:
            forked = Event.FromString(body).forked
        except DecodeError:
            logging.getLogger(__name__).warning("A log is damaged. `perdure doctor` names its session.")
        else:
            forks.append({"key": key, "source": forked.source.replace("\0", "\ufffd"), "seq": forked.at_seq})
    if forks:
        connection.execute(text(_SET_SOURCE), forks)
