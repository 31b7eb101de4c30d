"""Which tenants may use which agents."""

from perdure.server.access import DEFAULT_TENANT
from perdure.server.agents.registry import Agents


def serves(agents: Agents, name: str, tenant: str) -> bool:
    """Whether the agent, and every agent that it can hand work to, is open to the tenant."""
    reached, waiting = set(), {name}
    while waiting:
        reached.add(name := waiting.pop())
        settings = agents.settings(name)
        # In a folder that all its sessions share, tenants would see each other's files.
        tenants = settings.tenants or [DEFAULT_TENANT if agents.workspace(name).folder else tenant]
        if tenant not in tenants:
            return False
        waiting |= set(settings.subagents) - reached
    return True
