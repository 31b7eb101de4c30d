"""One daemon, with its web port, whose agent serves customers."""

import secrets
from types import SimpleNamespace

import pytest

from tests.support.daemon import Daemon, agent_table, free_port
from tests.support.model_server import ScriptedModel
from tests.support.shop_fixtures import Shop

_TOOLS = '''
import json

from perdure.kernel import ToolContext


def who(ctx: ToolContext) -> str:
    """Say what a tool can know of its session."""
    return json.dumps([ctx.user and ctx.user.id, ctx.context, ctx.labels])


def orders(customer: str) -> str:
    """List a customer's orders."""
    return f"internal orders of {customer}"
'''
_OWN_ORDERS = """
[[agents.default.rules]]
tool = "orders"
decision = "deny"
when.customer = { not = { same_as = "user.id" } }
"""


class Storefront(Shop):
    def config(self):
        tools = ["front_tools:who", "front_tools:orders", "shop_tools:refund", "ask_user", "write_file"]
        keys = {"tools": tools, "ask": ["refund"], "allow": ["write_file"], "system": "An internal prompt."}
        return "\n".join(
            [
                agent_table(
                    self.model, "default", subagents=["clerk"], system_values=["context.plan"], **keys
                ),
                _OWN_ORDERS,
                agent_table(self.model, "clerk", **keys),
                agent_table(self.model, "guarded", second_person=True, **keys),
            ]
        )

    def daemon_options(self, **server):
        options = super().daemon_options(**server)
        options["files"]["front_tools.py"] = _TOOLS
        return options


@pytest.fixture(scope="session")
def _shared_storefront(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("storefront")
    with ScriptedModel() as model:
        shop, web = Storefront(folder, model), f"127.0.0.1:{free_port()}"
        shop.database_url, shop.url = postgres.create_database(migrated=True), f"http://{web}"
        options = shop.daemon_options(heartbeat_s=0.3)
        shop.daemon = Daemon(folder / "daemon", shop.database_url, shop.config(), web=web, **options).start()
        yield shop
        shop.daemon.kill()


@pytest.fixture
def storefront(_shared_storefront):
    printed = len(_shared_storefront.daemon.output)
    yield _shared_storefront
    print(news := _shared_storefront.daemon.output[printed:])
    assert "Traceback" not in news


@pytest.fixture
async def people(storefront):
    """Clients in a new tenant: `staff`, the customers `ann` and `bo`, and a `backend` that acts for ann."""
    tenant, daemon = f"t{secrets.token_hex(4)}", storefront.daemon
    async with daemon.client() as owner:
        tokens = {
            name: (await owner.create_token(name, roles, tenant=tenant)).secret
            for name, roles in {
                "staff": "admin",
                "ann": "chat",
                "bo": "chat",
                "web": ["run", "approve"],
            }.items()
        }
    clients = {name: daemon.client(token) for name, token in tokens.items()}
    clients["backend"] = daemon.client(tokens["web"], user="ann")
    yield SimpleNamespace(tenant=tenant, tokens=tokens, **clients)
    for client in clients.values():
        await client.close()
