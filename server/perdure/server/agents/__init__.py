"""Turns the config's tables into kernel agents, and finds the one that runs a session."""

from perdure.server.agents.registry import AgentInfo, Agents

__all__ = ["AgentInfo", "Agents"]
