"""Which agents the live replicas host. A session of any other agent is stuck until one does."""

from collections.abc import Collection

from perdure.storage.database import Database


def unhosted(agent: str) -> str:
    """SQL that is true if no live replica hosts the agent that the expression `agent` gives."""
    return f"""(
        {agent} <> all(array(select unnest(agents) from perdure.replicas where expires_at > now()))
        and not exists (select from perdure.replicas where expires_at > now() and agents is null))"""


def missing_agent(agent: str) -> str:
    """Why a session of such an agent cannot run, and the remedy."""
    return (
        f"no running daemon has its agent, {agent!r}. Put that back in the config, "
        "or switch the session to another agent."
    )


async def announce_agents(database: Database, replica: int, agents: Collection[str]) -> None:
    await database.fetch("update perdure.replicas set agents = $2 where id = $1", replica, list(agents))


async def is_hosted(database: Database, agent: str) -> bool:
    return not (await database.fetch(f"select {unhosted('$1::text')}", agent))[0][0]
