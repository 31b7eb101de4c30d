"""How far the index and the meter should have read a session's log."""

from perdure.storage.connection.connecting import Connection

_LAST_OTHER = """
select max(seq) from perdure.events
where (tenant, session_key) = ($1, $2) and seq > $3 and kind <> 'diagnostic'
"""


async def head_to_have_read(connection: Connection, tenant: str, key: int, read: int, head: int) -> int:
    """For a session that is not due. A diagnostic, such as a tool's late result, does not make it so."""
    return read if read < head and not await connection.fetchval(_LAST_OTHER, tenant, key, read) else head
