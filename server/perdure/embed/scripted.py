"""What a test does to each daemon that starts during it: one scripted model, and storage of its own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perdure.kernel import ModelProvider
from perdure.server.config import Config, ServerConfig

_KEPT_SERVER_KEYS = {"lease_ttl_s", "poll_interval_s", "heartbeat_s", "max_sessions"}


@dataclass(frozen=True)
class Scripted:
    model: ModelProvider
    database: str
    data_dir: Path

    def confine(self, config: Config) -> Config:
        kept = ServerConfig(**config.server.model_dump(include=_KEPT_SERVER_KEYS))
        return config.model_copy(update={"server": kept}).with_server(
            listen="127.0.0.1:0",
            web="off",
            public_url="http://callbacks.invalid",
            database=self.database,
            data_dir=self.data_dir,
            drain_s=0.0,
        )


current: Scripted | None = None


def cut_off(document: dict[str, Any]) -> None:
    """Take out of a config what would act by itself, and secrets that a test's machine need not have."""
    for key in ("webhook", "schedules", "providers"):
        document.pop(key, None)
    if isinstance(server := document.get("server"), dict):
        document["server"] = {key: server[key] for key in server.keys() & _KEPT_SERVER_KEYS}
    for tables in map(document.get, ("agents", "models", "auth")):
        for table in tables.values() if isinstance(tables, dict) else ():
            for key in ("api_key", "headers", "client_secret") if isinstance(table, dict) else ():
                table.pop(key, None)
