"""Sign-ins of people whom an issuer vouched for."""

from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    # Not in `sign_ins`, where an older replica would take a row with no token for the daemon's own.
    op.execute(
        """
        create table perdure.people_sign_ins (
            digest bytea primary key,
            auth_name text not null,
            tenant text not null,
            user_id text not null,
            user_issuer text not null,
            groups text[] not null,
            created_at timestamptz not null default now(),
            expires_at timestamptz not null
        )
        """
    )
    op.execute("create index people_sign_ins_of_user on perdure.people_sign_ins (tenant, user_id)")
