"""Note what each session waits for besides people, and make the key that signs callback URLs."""

from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    # By the wait's id. `pending` counts these as well as requests, which makes the status "waiting".
    op.execute("alter table perdure.sessions add column waits jsonb not null default '{}'")
    op.execute("create table perdure.callback_key (secret text primary key)")
    op.execute("insert into perdure.callback_key values (gen_random_uuid()::text || gen_random_uuid()::text)")
