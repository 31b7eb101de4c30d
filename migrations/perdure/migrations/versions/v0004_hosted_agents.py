"""Note which agents each replica hosts, so that a session which none can run is told apart."""

from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    # Null until the replica has said, and then it is taken to host any.
    op.execute("alter table perdure.replicas add column agents text[]")
    op.execute("create index sessions_stopped on perdure.sessions (key) where problem <> ''")
