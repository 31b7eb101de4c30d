import re
from pathlib import Path

from perdure.server.config import AgentConfig, LimitsConfig, ServerConfig, load_config

PAGE = (Path(__file__).parents[3] / "docs/replicas.md").read_text()


def test_the_examples_load_and_every_key_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://perdure@postgres/perdure")
    for example in re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / "perdure.toml").write_text(example)
        assert load_config(tmp_path / "perdure.toml").server.database
    keys = {key for table in (ServerConfig, LimitsConfig, AgentConfig) for key in table.model_fields}
    not_keys = {"events_lost", "statement_timeout"}  # The code of a diagnostic, and a setting of Postgres.
    assert set(re.findall(r"`([a-z]+_[a-z_]+)`", PAGE)) <= keys | not_keys


def test_the_default_intervals_allow_a_takeover_within_ten_seconds():
    defaults, longest_beat_s = ServerConfig(), 1
    assert defaults.lease_ttl_s + longest_beat_s + defaults.poll_interval_s < 10
