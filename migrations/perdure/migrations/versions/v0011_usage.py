"""Usage by session and day, the totals and raises of budgets, and the feedback that stands.

Every session begins unmetered, so daemons fill the new tables from the logs while they serve.
"""

from alembic import op

revision = "0011"
down_revision = "0010"

_COUNTS = """
    calls bigint not null,
    input_tokens bigint not null,
    output_tokens bigint not null,
    cache_read_tokens bigint not null,
    cache_write_tokens bigint not null,
    cost_nanousd bigint not null,
    unpriced_calls bigint not null,
    unmetered_calls bigint not null
"""

# None of these has a foreign key. Usage outlives its session, and the meter must never wait for a session's
# row, since an erasure holds that row while it waits for the meter.
_STATEMENTS = [
    # What `active_at` was when the log was last metered to its end.
    "alter table perdure.sessions add column metered_at timestamptz",
    """
    create index sessions_unmetered on perdure.sessions (tenant, user_id, key)
    where metered_at is distinct from active_at
    """,
    """
    create table perdure.metered_sessions (
        session_key bigint primary key,
        seq integer not null,                -- The last event that has been read, and what held at it.
        agent text not null,
        model text not null,
        caller text                          -- The agent whose model call was under way.
    ) with (fillfactor = 80)
    """,
    f"""
    create table perdure.usage (
        session_key bigint not null,         -- Zero for all people who have been erased.
        {_COUNTS},
        day date not null,
        tenant text not null,
        agent text not null,
        model text not null,
        user_id text not null,
        user_issuer text not null,
        labels text[] not null,
        primary key (session_key, tenant, day, agent, model)
    ) with (fillfactor = 80)
    """,
    "create index usage_by_day on perdure.usage (tenant, day)",
    "create index usage_of_user on perdure.usage (tenant, user_id) where user_id <> ''",
    f"""
    create table perdure.daily_usage (
        {_COUNTS},
        day date not null,
        tenant text not null,
        user_id text not null,               -- Empty for the whole tenant, here and in the next table.
        user_issuer text not null,
        primary key (tenant, user_id, user_issuer, day)
    ) with (fillfactor = 80)
    """,
    """
    create table perdure.budget_raises (
        tenant text not null,
        user_id text not null,
        user_issuer text not null,
        period text not null,                -- A day or a month.
        budget text not null,
        max_tokens bigint,
        max_cost_usd float8,
        primary key (tenant, user_id, user_issuer, period, budget)
    )
    """,
    """
    create table perdure.ratings (
        session_key bigint not null,
        score float8 not null,
        target_seq integer not null,
        seq integer not null,
        tenant text not null,
        author text not null,                -- A digest of the name.
        primary key (tenant, session_key, target_seq, author)
    )
    """,
]


def upgrade() -> None:
    for statement in _STATEMENTS:
        op.execute(statement)
