"""The TypeScript client imports a history, and returns at a wait. The program makes most assertions."""

import pytest

from tests.support.model_server import Call

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_an_imported_session_runs_to_its_request_and_on_to_its_end(app, shop):
    name = shop.script("unused", Call("refund", {"amount": 5}), "Done.")
    session = (await app.run("waiting", shop.daemon, name)).strip()
    assert shop.journal(session) == ["refund 5 0"]
    assert b"deployed last week" in shop.requests(name)[0].raw
