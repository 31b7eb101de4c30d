"""Sign-ins: secrets that stand for a token until they expire or are ended."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.execute(
        """
        create table perdure.sign_ins (
            digest bytea primary key,
            -- Null for the daemon's own token, which is not stored.
            token_digest bytea references perdure.tokens (digest) on delete cascade,
            expires_at timestamptz not null
        )
        """
    )
    op.execute("create index sign_ins_by_token on perdure.sign_ins (token_digest)")
