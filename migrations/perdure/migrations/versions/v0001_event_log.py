"""The event log, its owners, its projections and the tokens that open it."""

from alembic import op

revision = "0001"
down_revision = None

_LOG = [
    # A session's id can be long and can be used again after an erasure, so other tables refer to its `key`.
    # Half of each page is left free, and no indexed column changes during a step, so that a step's update
    # of this row touches no index.
    """
    create table perdure.sessions (
        key bigint not null unique,
        tenant text not null,
        id text not null,
        head integer not null,

        owner bigint,                -- A replica. It is dead if it has no row.
        epoch bigint,                -- Drawn anew for each claim.
        ticket bigint,               -- The owner's name for that claim, in case the reply was lost.
        wake_at timestamptz,         -- When the session is due. It stays due while it is owned.
        takeovers integer not null,
        problem text not null,

        agent text not null,
        model text not null,
        title text not null,
        parent text not null,
        ancestors text[] not null,
        ancestor_agents text[] not null,
        runs integer not null,
        running boolean not null,
        stopping boolean not null,
        pending integer not null,
        stop_reason text not null,
        input_tokens bigint not null,
        output_tokens bigint not null,
        cache_read_tokens bigint not null,
        cache_write_tokens bigint not null,
        cost_nanousd bigint,         -- Whole numbers add up to the same in any order.
        created_at timestamptz not null,
        active_at timestamptz not null,
        status text not null generated always as (
            case when running and stopping then 'stopping' when pending > 0 then 'waiting'
                 when running then 'running' else 'idle' end
        ) stored,
        primary key (tenant, id)
    ) with (fillfactor = 50)
    """,
    "create sequence perdure.session_keys",
    "create sequence perdure.epochs",
    """
    create table perdure.events (
        session_key bigint not null,
        time timestamptz not null,
        seq integer not null,
        abridged boolean not null,   -- `body` is a preview, and the whole event is in `bodies`.
        tenant text not null,
        kind text not null,
        body bytea not null,
        primary key (tenant, session_key, seq)
    )
    """,
    """
    create table perdure.bodies (
        session_key bigint not null,
        seq integer not null,
        tenant text not null,
        body bytea not null,
        primary key (tenant, session_key, seq)
    )
    """,
    """
    create table perdure.snapshots (
        session_key bigint not null,
        seq integer not null,
        tenant text not null,
        version text not null,
        data bytea not null,
        primary key (tenant, session_key)
    )
    """,
    """
    create table perdure.replicas (
        id bigint generated always as identity primary key,
        address text not null,
        folder_id text not null,
        expires_at timestamptz not null
    )
    """,
    """
    create table perdure.requests (
        session_key bigint not null,
        time timestamptz not null,
        seq integer not null,
        tenant text not null,
        id text not null,
        body bytea not null,
        primary key (tenant, session_key, seq)
    )
    """,
    """
    create table perdure.outbox (
        session_key bigint not null,
        due_at timestamptz not null default now(),
        seq integer not null,
        attempts integer not null default 0,
        tenant text not null,
        primary key (tenant, session_key, seq)
    )
    """,
]

_SECRETS = [
    """
    create table perdure.tokens (
        tenant text not null,
        name text not null,
        roles text[] not null,
        digest bytea not null unique,  -- SHA-256 of the secret, which is never stored.
        created_at timestamptz not null default now(),
        primary key (tenant, name)
    )
    """,
    # Replicas share this. Whoever can read it can read the logs too, and it opens only their deltas.
    "create table perdure.relay (secret text primary key)",
    "insert into perdure.relay values (gen_random_uuid()::text || gen_random_uuid()::text)",
]

# Every row satisfies these two predicates, and only the listings state them. Without them, a plan made
# while a table is small may look one row up through a listing's index, and stay cached as it grows.
_LISTED = "where active_at > '-infinity'"
_ASKED = "where time > '-infinity'"

_INDEXES = [
    "create index sessions_due on perdure.sessions (wake_at) where wake_at is not null",
    f"create index sessions_recent on perdure.sessions (tenant, active_at, key) {_LISTED}",
    f"create index sessions_by_agent on perdure.sessions (tenant, agent, active_at, key) {_LISTED}",
    f"create index sessions_by_parent on perdure.sessions (tenant, parent, active_at, key) {_LISTED}",
    f"create index sessions_by_status on perdure.sessions (status, tenant, active_at, key) {_LISTED}",
    """
    create index sessions_below on perdure.sessions using gin (ancestors)
    with (fastupdate = off) where parent <> ''
    """,
    """
    create index sessions_at_rest on perdure.sessions (active_at)
    where parent = '' and agent <> '' and status = 'idle' and wake_at is null
    """,
    f"create index requests_oldest on perdure.requests (tenant, time, session_key, seq) {_ASKED}",
    "create index outbox_due on perdure.outbox (due_at)",
]

_GUARDS = [
    """
    create function perdure.refuse_change() returns trigger language plpgsql as $$
    begin
        raise exception 'perdure.% is append-only and refuses %', tg_table_name, tg_op;
    end $$
    """,
    """
    create function perdure.refuse_partial_erasure() returns trigger language plpgsql as $$
    begin
        if exists (
            select from (select distinct tenant, session_key from erased) gone
            where (select true from perdure.sessions s where s.key = gone.session_key)
               or (select true from perdure.events e
                   where (e.tenant, e.session_key) = (gone.tenant, gone.session_key) limit 1)
        ) then
            raise exception 'perdure.% is append-only: only a whole session can be erased', tg_table_name;
        end if;
        return null;
    end $$
    """,
]


def upgrade() -> None:
    for statement in (*_LOG, *_SECRETS, *_INDEXES, *_GUARDS):
        op.execute(statement)
    for table in ("events", "bodies"):
        op.execute(
            f"create trigger append_only before update or truncate on perdure.{table} "
            "execute function perdure.refuse_change()"
        )
        op.execute(
            f"create trigger whole_sessions_only after delete on perdure.{table} "
            "referencing old table as erased execute function perdure.refuse_partial_erasure()"
        )
