"""`perdure schedules`, on the real clock."""

import re

from tests.support.model_server import Call


def test_a_schedule_from_its_making_to_its_deletion(perdure, shop, elsewhere):
    prompt = shop.script(Call("refund", {"amount": 5})) + " \x1b[31mis due."
    create = "schedules", "create", "leap", prompt
    assert "the hour field cannot be '24'" in perdure(*create, "--cron", "0 24 * * *", status=1).err
    assert "'Europe/Oslo'?" in perdure(*create, "--every-s", 60, "--timezone", "Oslo", status=1).err
    assert "--catch-up-s" in perdure(*create, "--every-s", 60, "--catch-up-s=-1", status=2).err
    assert perdure("schedules").err == "There are no schedules.\n"

    made = perdure(*create, "--cron", "30 7 29 2 *", "--timezone", "Europe/Oslo").out
    assert "At 07:30 on February 29 (30 7 29 2 * Europe/Oslo)" in made and "\x1b" not in made
    assert made.count("-02-29 07:30 CET") == 3
    assert "already; replace it" in perdure(*create, "--every-s", 60, status=1).err
    assert perdure("schedules", "pause", "leap").out == "Paused leap.\n"

    session = perdure("schedules", "trigger", "leap").out.strip()
    assert (
        f"The firing was skipped: the run in session {session}"
        in perdure("schedules", "trigger", "leap", status=1).err
    )
    listed = perdure("schedules", "list")
    assert re.search(r"leap +default +30 7 29 2 \* Europe/Oslo +paused +skipped \d+s ago", listed.out)
    assert f"leap: No run starts until the one in {session} ends." in listed.err
    assert re.search(rf"started +admin +{session} \(", perdure("schedules", "show", "leap").out)
    [shown] = perdure("schedules", "show", "leap", "--json").objects
    assert [firing["outcome"] for firing in shown["firings"]] == ["skipped", "started"]

    assert "-02-29 07:30 CET" in perdure("schedules", "resume", "leap").out
    assert perdure("schedules", "delete", "leap").out == "Deleted leap.\n"
    assert "there is no schedule 'leap'" in perdure("schedules", "pause", "leap", status=1).err
    elsewhere.delete(session)
