"""`perdure.toml`: what it may hold, and how it is read. It imports nothing else of the daemon."""

from perdure.server.config.agent_tables import AgentConfig, ModelConfig, SandboxConfig
from perdure.server.config.loading import load_config
from perdure.server.config.mistakes import did_you_mean
from perdure.server.config.tables import Config, LimitsConfig, ServerConfig, WebhookConfig

__all__ = [
    "AgentConfig",
    "Config",
    "LimitsConfig",
    "ModelConfig",
    "SandboxConfig",
    "ServerConfig",
    "WebhookConfig",
    "did_you_mean",
    "load_config",
]
