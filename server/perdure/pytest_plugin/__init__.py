"""Fixtures for an application's tests. pytest loads this in every run, so it imports the rest only on use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from perdure.client import SyncClient
    from perdure.kernel.internal import FakeProvider
    from perdure.pytest_plugin.storage import Storage


@pytest.fixture(scope="session")
def _perdure_storage() -> Iterator[Storage]:
    from perdure.pytest_plugin.storage import temporary_storage

    with temporary_storage() as storage:
        yield storage


@pytest.fixture
def scripted_model(_perdure_storage: Storage, monkeypatch: pytest.MonkeyPatch) -> Iterator[FakeProvider]:
    """The model of every daemon that `perdure.embed.serve` starts in this test. Give it replies with `add`.

    Such a daemon gets an empty database and a temporary folder in place of its own.
    """
    from perdure.embed import scripted
    from perdure.kernel import fake_provider

    model = fake_provider([])
    with _perdure_storage.for_one_test() as (database, data_dir):
        monkeypatch.setattr(scripted, "current", scripted.Scripted(model, database, data_dir))
        yield model


@pytest.fixture
def start_perdure(
    scripted_model: FakeProvider, monkeypatch: pytest.MonkeyPatch
) -> Iterator[Callable[..., SyncClient]]:
    """Call it as you would `perdure.embed.serve`, for a daemon on `scripted_model` and its `SyncClient`.

    For the rest of the test, any other client finds that daemon too.
    """
    from anyio.from_thread import start_blocking_portal

    from perdure.client import SyncClient
    from perdure.embed import serve

    with start_blocking_portal() as portal, contextlib.ExitStack() as stack:

        def start(*args: Any, **kwargs: Any) -> SyncClient:
            daemon = stack.enter_context(portal.wrap_async_context_manager(serve(*args, **kwargs)))
            for name in [name for name in os.environ if name.startswith("PERDURE_TLS")]:
                monkeypatch.delenv(name)
            monkeypatch.setenv("PERDURE_SERVER", daemon.address)
            monkeypatch.setenv("PERDURE_TOKEN", daemon.token)
            return stack.enter_context(SyncClient())

        yield start
