"""Set-up for every test. Fixtures go in tests/support/*_fixtures.py, which are loaded from here."""

import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

_SCRUBBED_PREFIXES = (
    "PERDURE_",
    "OTEL_",
    "PG",
    "OPENAI_",
    "AZURE_OPENAI_",
    "ANTHROPIC_",
    "AWS_",
    "OLLAMA_",
    "LLAMA_",
)
_SCRUBBED_SUFFIXES = ("_API_KEY", "_API_BASE", "_BASE_URL", "_AUTH_TOKEN", "HF_TOKEN", "DATABASE_URL")

# No test, and no process that one starts, may reach the developer's own models, daemon or database.
for name in os.environ.keys() - {"PERDURE_CACHE_DIR"}:
    if name.startswith(_SCRUBBED_PREFIXES) or name.endswith(_SCRUBBED_SUFFIXES):
        del os.environ[name]
os.environ.pop("PYTHONUNBUFFERED", None)  # Commands must buffer their output as they do for users.

settings.register_profile(
    "perdure", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("perdure")

pytest.register_assert_rewrite("tests.support")  # Before one fixture module imports another.
pytest_plugins = [
    "tests.support.postgres",
    *(f"tests.support.{path.stem}" for path in sorted(Path(__file__).parent.glob("support/*_fixtures.py"))),
]


def pytest_collection_finish():
    gc.freeze()  # Or each full collection would search everything that the tests import.
    gc.set_threshold(10_000)
