"""Two replicas, one with its console, whose users and tenants have budgets."""

import contextlib
import secrets

import pytest

from tests.support.daemon import Daemon, agent_table, free_port
from tests.support.model_server import ScriptedModel
from tests.support.shop_fixtures import Shop

PRICED_MODEL = "openai:gpt-4o"
BUDGETS = """
[budgets.daily]
per = "user"
window = "day"
max_tokens = 1000

[budgets.monthly]
per = "tenant"
window = "month"
max_cost_usd = 1
"""


@pytest.fixture(scope="session")
def budgeted(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("budgeted")
    with ScriptedModel() as model:
        shop, web = Shop(folder, model), f"127.0.0.1:{free_port()}"
        keys = {"model": PRICED_MODEL, "tools": ["shop_tools:lookup"]}
        shop.agents = (
            agent_table(model, "default", subagents=["helper"], **keys)
            + agent_table(model, "helper", **keys)
            + agent_table(model, "unpriced")
        )
        shop.database_url, shop.console = postgres.create_database(migrated=True), f"http://{web}"
        shop.daemon, shop.other = shop.daemons = [
            Daemon(folder / name, shop.database_url, shop.agents + BUDGETS, web=on, **shop.daemon_options())
            for name, on in (("one", web), ("other", "off"))
        ]
        try:
            for daemon in shop.daemons:
                daemon.start()
            yield shop
        finally:
            for daemon in shop.daemons:
                daemon.kill()
        assert "Traceback" not in shop.daemon.output + shop.other.output


class Tenant:
    """A tenant of one test's own, so that it has whole budgets."""

    def __init__(self, shop, stack):
        self.name, self.secrets = f"t{secrets.token_hex(4)}", {}
        self._shop, self._stack = shop, stack

    async def client(self, name="staff", role="admin", daemon=None, user=None):
        if name not in self.secrets:
            async with self._shop.daemon.client() as owner:
                self.secrets[name] = (await owner.create_token(name, [role], tenant=self.name)).secret
        client = (daemon or self._shop.daemon).client(self.secrets[name], user=user)
        return await self._stack.enter_async_context(client)


@pytest.fixture
async def tenant(budgeted):
    async with contextlib.AsyncExitStack() as stack:
        yield Tenant(budgeted, stack)
