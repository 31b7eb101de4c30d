"""The TypeScript client's calls for waits and signals. The program makes the assertions."""

import pytest

from tests.support.model_server import Call

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_a_wait_is_listed_and_its_signal_applies_once(app, courier):
    name = courier.script(Call("wait_for_signal", {"topic": "paid", "timeout_s": 3600}), "Done.")
    assert await app.run("signals", courier.daemon, name) == ""
