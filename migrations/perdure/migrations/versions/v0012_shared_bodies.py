"""One copy, for each tenant, of the files that many sessions start from."""

from alembic import op

revision = "0012"
down_revision = "0011"

_STATEMENTS = [
    """
    create table perdure.shared_bodies (
        tenant text not null,
        digest bytea not null,
        body bytea not null,
        primary key (tenant, digest)
    )
    """,
    # With `shared`, an event is `body`, `own` and that row's body, joined. An older replica reads only the
    # first, which is an event of no known kind, and so leaves the session to a newer one.
    """
    alter table perdure.bodies add own bytea, add shared bytea,
        add foreign key (tenant, shared) references perdure.shared_bodies
    """,
    "create index bodies_sharing on perdure.bodies (tenant, shared) where shared is not null",
    # The lock keeps an erasure from taking the row before the caller has committed its reference.
    """
    create function perdure.share_body(owner text, content bytea) returns bytea strict language plpgsql as $$
    declare
        hash bytea := sha256(content);
    begin
        loop
            perform from perdure.shared_bodies where (tenant, digest) = (owner, hash) for key share;
            if found then
                return hash;
            end if;
            insert into perdure.shared_bodies values (owner, hash, content) on conflict do nothing;
        end loop;
    end $$
    """,
    # Locked first, so that the delete sees what any append or erasure that held a row has committed.
    """
    create function perdure.drop_unshared() returns trigger language plpgsql as $$
    begin
        perform from perdure.shared_bodies where (tenant, digest) in (select tenant, shared from erased)
        order by tenant, digest for update;
        delete from perdure.shared_bodies s where (tenant, digest) in (select tenant, shared from erased)
            and not exists (select from perdure.bodies b where (b.tenant, b.shared) = (s.tenant, s.digest));
        return null;
    end $$
    """,
    """
    create trigger drop_unshared after delete on perdure.bodies
    referencing old table as erased execute function perdure.drop_unshared()
    """,
    """
    create trigger append_only before update or truncate on perdure.shared_bodies
    execute function perdure.refuse_change()
    """,
]


def upgrade() -> None:
    for statement in _STATEMENTS:
        op.execute(statement)
