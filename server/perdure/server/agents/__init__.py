"""Makes kernel agents of the config's tables, and finds a session's. It may import `access` and below."""

from perdure.server.agents.registry import AgentInfo as AgentInfo, Agents as Agents
