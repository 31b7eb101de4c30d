"""One daemon, with its console, whose agents' refunds need a quorum."""

import contextlib

import pytest

from tests.support.daemon import Daemon, agent_table, free_port
from tests.support.model_server import Call, ScriptedModel
from tests.support.shop_fixtures import Shop, finished, pending

_RULE = """
[[agents.{}.rules]]
tool = ["refund", "pay"]
decision = "ask"
when.amount = {{ gt = 500 }}
reason = "large payments go through finance"
approvers = ["finance"]
quorum = 2
escalate = [{{ after_s = {}, to = ["managers"] }}]
"""
_PAY = """
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from perdure.kernel import ToolContext
from shop_tools import journal


class Payee(BaseModel):
    name: str
    account: int


def pay(
    ctx: ToolContext,
    amount: Annotated[float, Field(gt=0, description="What to pay, with VAT.")],
    payee: Payee,
    currency: Literal["EUR", "NOK"] = "EUR",
    urgent: bool = False,
    note: str | None = None,
    api_key: str = "",
) -> str:
    journal(ctx, repr((amount, payee.name, payee.account, currency, urgent, note, api_key)))
    return "paid"
"""


@pytest.fixture(scope="session")
def treasury(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("treasury")
    with ScriptedModel() as model:
        shop, web = Shop(folder, model), f"127.0.0.1:{free_port()}"
        tools = ["shop_tools:refund", "payments:pay"]
        keys = {"tools": tools, "ask": ["refund", "pay"]}
        tables = [
            agent_table(model, "default", subagents=["lax"], **keys) + _RULE.format("default", 3600),
            agent_table(model, "guarded", second_person=True, **keys) + _RULE.format("guarded", 3600),
            agent_table(model, "impatient", **keys) + _RULE.format("impatient", 3),
            agent_table(model, "lax", tools=tools),
        ]
        options = shop.daemon_options()
        options["files"]["payments.py"] = _PAY
        shop.database_url = postgres.create_database()
        shop.daemon = Daemon(folder / "daemon", shop.database_url, "\n".join(tables), web=web, **options)
        shop.console = f"http://{web}"
        try:
            shop.daemon.start()
            yield shop
        finally:
            shop.daemon.kill()
        assert "Traceback" not in shop.daemon.output


class Team:
    """The people of one test, and the sessions that wait for them."""

    def __init__(self, shop, admin, stack):
        self.shop, self.admin, self.secrets, self.sessions = shop, admin, {}, []
        self._stack = stack

    async def person(self, name, *groups, roles=("approve", "run"), **options):
        self.secrets[name] = (await self.admin.create_token(name, roles, groups=groups, **options)).secret
        return await self._stack.enter_async_context(self.shop.daemon.client(self.secrets[name]))

    async def request(self, call=None, agent="default", by=None):
        """Start a session that makes a call, by default a refund of 900, and return its name and request."""
        self.sessions.append(name := self.shop.script(call or Call("refund", {"amount": 900}), "Done."))
        await (by or self.admin).start(name, session=name, agent=agent)
        return name, (await pending(self.admin, name))[0]


@pytest.fixture
async def team(treasury):
    """The inbox is empty and the names are free again after each test."""
    async with contextlib.AsyncExitStack() as stack:
        team = Team(treasury, await stack.enter_async_context(treasury.daemon.client()), stack)
        yield team
        for session in team.sessions:
            await team.admin.cancel(session)
            await finished(team.admin, session)
        for token in await team.admin.tokens():
            await team.admin.revoke_token(token.name)
