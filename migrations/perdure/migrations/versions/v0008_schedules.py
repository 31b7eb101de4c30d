"""Schedules, the record of their firings, and which of them each replica's config has."""

from alembic import op

revision = "0008"
down_revision = "0007"

_STATEMENTS = [
    # Schedules go by this clock alone, so replicas whose own clocks differ agree on what is due.
    "create function perdure.clock() returns timestamptz language sql stable as 'select now()'",
    """
    create table perdure.schedules (
        key bigint generated always as identity primary key,
        tenant text not null,
        name text not null,

        agent text not null,
        prompt text not null,
        cron text not null,
        every_s integer not null,
        timezone text not null,
        overlap text not null,
        catch_up_s integer not null,
        session text not null,
        digest text not null,                  -- Of all the above.
        created_by text not null,              -- Empty if it comes from the config.
        command_id text not null,

        paused_by text not null default '',
        next_at timestamptz,                   -- The first time that has no firing yet. Null while paused.
        firings bigint not null default 0,
        last_session text not null default '',
        owner bigint,                          -- The replica that is firing it. It is dead if it has no row.
        unique (tenant, name)
    )
    """,
    "create index schedules_due on perdure.schedules (next_at)",
    """
    create table perdure.firings (
        schedule_key bigint not null references perdure.schedules on delete cascade,
        number bigint not null,
        nominal_at timestamptz not null,
        updated_at timestamptz not null default perdure.clock(),
        run integer,
        command_id text not null,
        session text not null,
        outcome text not null,
        reason text not null default '',
        triggered_by text not null default '',
        traceparent text not null default '',
        primary key (schedule_key, number),
        unique (schedule_key, command_id)
    )
    """,
    """
    create index firings_unsettled on perdure.firings (schedule_key)
    where outcome in ('pending', 'queued', 'starting')
    """,
    # From "tenant/name" to the digest of the definition.
    "alter table perdure.replicas add column schedules jsonb not null default '{}'",
]


def upgrade() -> None:
    for statement in _STATEMENTS:
        op.execute(statement)
