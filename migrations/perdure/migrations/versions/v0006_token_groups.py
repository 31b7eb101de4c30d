"""Groups on tokens, and tokens that expire."""

from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.execute(
        """
        alter table perdure.tokens
            add column groups text[] not null default '{}',
            add column expires_at timestamptz
        """
    )
