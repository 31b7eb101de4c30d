import pytest

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_the_client_acts_for_a_user_and_erases_them(app, storefront):
    name = storefront.script("Hello.")
    assert await app.run("users", storefront.daemon, name) == "Hello. 1 0\n"
    assert storefront.requests(name)[0].system.endswith('{"context.plan":"gold"}')
