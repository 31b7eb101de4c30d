import pytest

from tests.support.model_server import Call
from tests.support.shop_fixtures import pending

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


async def test_a_backend_that_acted_for_a_user_is_no_second_person(app, storefront, people):
    name = storefront.script(Call("refund", {"amount": 5}), "Done.")
    await people.backend.start(name, session=name, agent="guarded")
    await pending(people.staff, name)
    printed = [
        await app.run("quorum", storefront.daemon, name, PERDURE_TOKEN=people.tokens[who])
        for who in ("web", "staff")
    ]
    assert printed[0] != "closed\n" and printed[1] == "closed\n"
