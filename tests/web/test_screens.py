"""The screens that no other browser test leaves open, and proof that the audit can fail."""

import pytest

from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import pending

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]  # The first may install the browser.


async def test_the_other_screens_are_accessible(shop, client, console, open_tab, accessible):
    name = shop.script(Reply(Call("lookup"), input_tokens=1200))
    await client.start(name, session=name, agent="frugal")
    [budget] = await pending(client, name)
    tab = await open_tab(f"{console}/new")
    for path in (f"/sessions/{name}?at=last", f"/sessions/{name}", "/sessions/none", "/sign-in", "/new"):
        await tab.goto(console + path)
        await accessible(tab)
    await client.deny(budget.id)

    await tab.evaluate("document.querySelector('main').append(document.createElement('button'))")
    with pytest.raises(AssertionError, match="<button></button>"):
        await accessible(tab)
    await tab.close()
