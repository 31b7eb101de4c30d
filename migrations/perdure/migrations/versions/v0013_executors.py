"""Tools that run elsewhere: their open calls, who is there to run them, and each pool's tools."""

from alembic import op

revision = "0013"
down_revision = "0012"

_STATEMENTS = (
    """
    create table perdure.offers (
        session_key bigint not null,
        time timestamptz not null,
        tenant text not null,
        id text not null,
        session text not null,
        pool text not null,
        digest text not null,
        claim text not null,
        executor text not null,
        primary key (tenant, session_key, id)
    )
    """,
    "create index offers_by_pool on perdure.offers (tenant, pool, time)",
    # The three arrays go together. A frontend has no pool and no tools.
    """
    create table perdure.executors (
        joined_at timestamptz not null default now(),
        expires_at timestamptz not null,
        tenant text not null,
        pool text not null,
        id text not null,
        name text not null,
        digests text[] not null,
        tools text[] not null,
        specs text[] not null,
        primary key (tenant, pool, id)
    )
    """,
    """
    create table perdure.pool_tools (
        tenant text not null,
        pool text not null,
        name text not null,
        digest text not null,
        spec text not null,
        primary key (tenant, pool, name)
    )
    """,
    "alter table perdure.tokens add column pool text not null default ''",
)


def upgrade() -> None:
    for statement in _STATEMENTS:
        op.execute(statement)
