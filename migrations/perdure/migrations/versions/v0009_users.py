"""A user and labels on sessions, tokens that are limited to agents, and a record of erasures."""

from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.execute(
        """
        alter table perdure.sessions
            add column user_id text not null default '',
            add column user_issuer text not null default '',
            -- It is a user's subagent, or a fork of one, and so is hidden from them.
            add column internal boolean not null default false,
            add column labels text[] not null default '{}'
        """
    )
    op.execute("create index sessions_of_user on perdure.sessions (tenant, user_id) where user_id <> ''")
    op.execute("create index sessions_labelled on perdure.sessions using gin (labels) where labels <> '{}'")
    op.execute("alter table perdure.tokens add column agents text[] not null default '{}'")
    op.execute(
        """
        create table perdure.erasures (
            number bigint generated always as identity primary key,
            tenant text not null,
            by text not null,
            started_at timestamptz not null default now(),
            finished_at timestamptz,
            sessions integer not null default 0,
            schedules integer not null default 0
        )
        """
    )
