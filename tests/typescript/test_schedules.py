"""The TypeScript client's calls for schedules. The program makes the assertions."""

import pytest

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_a_schedule_is_created_paused_triggered_and_deleted(app, web_shop):
    assert await app.run("schedules", web_shop.daemon, web_shop.script("Done.") + " is due.") == ""
