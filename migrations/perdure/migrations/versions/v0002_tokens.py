"""Access tokens, and the secret that replicas share."""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.execute(
        """
        create table perdure.tokens (
            tenant text not null,
            name text not null,
            roles text[] not null,
            digest bytea not null unique,  -- SHA-256 of the secret, which is never stored.
            created_at timestamptz not null default now(),
            primary key (tenant, name)
        )
        """
    )
    # Whoever can read this can read the logs too, and it gives access to nothing more than their deltas.
    op.execute("create table perdure.relay (secret text primary key)")
    op.execute("insert into perdure.relay values (gen_random_uuid()::text || gen_random_uuid()::text)")
