"""After an erasure, nothing of the person is in any table or in the data folder."""

import secrets

import pytest

from perdure.client import UnauthenticatedError
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, pending

pytestmark = pytest.mark.system

_TABLES = "select table_name::text from information_schema.tables where table_schema = 'perdure'"


def holding(postgres, storefront, planted):
    """The tables and files that hold the text, as text, as bytes or in a name."""
    url, folder = storefront.database_url, storefront.daemon.folder
    sql = "select count(*) from perdure.{} t where strpos(t::text, $1) > 0 or strpos(t::text, $2) > 0"
    tables = [name for (name,) in postgres.query(_TABLES, url=url)]
    found = {
        it for it in tables if postgres.query(sql.format(it), planted, planted.encode().hex(), url=url)[0][0]
    }
    for path in folder.rglob("*"):
        if planted in path.name or (path.is_file() and planted.encode() in path.read_bytes()):
            found.add(path.relative_to(folder).parts[0] + "/")
    return found


async def test_a_planted_string_is_gone_and_the_erasure_is_on_record(storefront, people, postgres):
    planted, staff = "planted" + "".join(secrets.choice("ghijklmnop") for _ in range(12)), people.staff
    token = await staff.create_token(planted, "chat")
    child = storefront.script(Call("write_file", {"path": "child.txt", "content": planted}), planted)
    name = storefront.script(
        Call("write_file", {"path": f"{planted}.txt", "content": planted}),
        Call("subagent", {"agent": "clerk", "prompt": child}),
        Call("refund", {"amount": 1, "token": "", "order": 1}),
        planted,
        Call("ask_user", {"question": planted}),
    )
    details = {"context": {"plan": planted}, "labels": {"who": planted}, "title": planted}
    async with storefront.daemon.client(people.tokens["web"], user=planted) as backend:
        await backend.create_session(name, **details)
        await staff.put_files(name, {"large.txt": planted * 20_000})
        await backend.start(name, session=name)
    await staff.deny((await pending(staff, name))[0].id, planted)
    await staff.fork(name, len(await finished(staff, name)), into="fork", restore_files=True)
    await staff.create_schedule("reminder", planted, cron="0 0 29 2 *", session=name)
    kept = (await people.bo.send(storefront.script("Hello."))).session

    async with storefront.daemon.client(token.secret) as customer:
        await customer.start(planted, session=name)
        await pending(staff, name)
        assert await staff.sessions(search=planted)
        before = holding(postgres, storefront, planted)
        assert before >= {
            "events",
            "shared_bodies",
            "sessions",
            "requests",
            "request_history",
            "session_words",
            "schedules",
        }
        assert any(place.endswith("/") for place in before)

        erasure = (await staff.erase_user(planted)).erasure
        with pytest.raises(UnauthenticatedError):
            await customer.sessions()
    assert holding(postgres, storefront, planted) == set()
    assert (erasure.by, erasure.sessions, erasure.schedules) == ("staff", 3, 1) and erasure.finished_at
    assert await staff.erasures() == [erasure]
    assert [it.id for it in await staff.sessions()] == [kept]
