import httpx2
import pytest

from perdure.web.console import running_console
from tests.web.agui.ui import Ui


@pytest.fixture
async def http(shop):
    """A signed-in client of a web server in front of the shop's daemon."""
    headers = {"Authorization": f"Bearer {shop.daemon.token}"}
    async with (
        running_console("127.0.0.1:0", shop.daemon.client) as url,
        httpx2.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False) as http,
    ):
        yield http


@pytest.fixture
def chat(shop, http):
    """Call it with the model's replies, for a UI in which the first message has been typed."""

    def chat(*replies, path="/agui"):
        name = shop.script(*replies)
        return Ui(http, name, path).say(name)

    return chat


@pytest.fixture
async def yard_url(yard):
    """A web server in front of a daemon whose agent takes client tools."""
    async with running_console("127.0.0.1:0", yard.daemon.client) as url:
        yield url
