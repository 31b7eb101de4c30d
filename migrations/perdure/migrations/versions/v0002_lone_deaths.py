"""Count the times that a daemon died while it ran one session and no other."""

from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.execute("alter table perdure.sessions add column lone_deaths integer not null default 0")
