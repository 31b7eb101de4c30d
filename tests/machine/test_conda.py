import asyncio

import pytest

from perdure.machine import SetupError, conda, conda_prefix


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_CACHE_DIR", str(tmp_path))


async def test_a_failed_install_is_tried_again_and_racing_callers_install_once(monkeypatch):
    attempts = []

    async def install(package_spec, prefix):
        attempts.append(package_spec)
        prefix.mkdir(exist_ok=True)
        await asyncio.sleep(0)
        if len(attempts) == 1:
            raise RuntimeError("connection\nreset")

    monkeypatch.setattr(conda, "_install", install)
    with pytest.raises(SetupError, match=r"Cannot install tool 1 from conda-forge \(connection reset\)"):
        await conda_prefix("tool 1")
    first, second = await asyncio.gather(conda_prefix("tool 1"), conda_prefix("tool 1"))
    assert first == second
    assert attempts == ["tool 1", "tool 1"]
