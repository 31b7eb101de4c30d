import pytest

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_the_client_knows_whose_approval_would_count(app, team):
    for name, group in (("ann", "finance"), ("flo", "sales"), ("bo", "finance")):
        await team.person(name, group)
    session, _ = await team.request()
    printed = [
        await app.run("quorum", team.shop.daemon, session, PERDURE_TOKEN=team.secrets[name])
        for name in ("flo", "ann", "ann", "bo")
    ]
    assert printed == ["2 from finance\n", *["1 more from finance\n"] * 2, "closed\n"]
