import pytest

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_the_client_gives_feedback_and_reads_usage(app, shop, client):
    session = shop.script("Hello.")
    await client.create_session(session, labels={"case": session})
    await client.send(session, session=session)

    assert await app.run("usage", shop.daemon, session) == "0 Curt. 1 undefined\n"
