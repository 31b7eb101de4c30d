"""A deploy that changes a tool while an approval waits, as each frontend shows it."""

import json
import signal

import httpx2
import pytest

from perdure.kernel import MatchedRule
from perdure.web.console import running_console
from tests.support.daemon import TOKEN, agent_table, eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type, pending

TILL = """
from perdure.kernel import define_tool

@define_tool(version="{unit}")
def refund(order: int, amount: int = 9000) -> str:
    return f"{{amount}} {unit}"
"""
RULES = """
[[agents.default.rules]]
tool = "refund"
decision = "ask"
when.amount = { gt = 500 }
id = "large"
reason = "It is over the limit."

[[agents.default.rules]]
tool = "refund"
decision = "ask"
id = "audit"
reason = "It is audit week."
"""


@pytest.mark.system
async def test_an_approval_from_before_a_deploy_is_asked_again_with_every_rule_and_a_note(
    model_server, start_daemon
):
    config = agent_table(model_server, tools=["till:refund"]) + RULES
    daemon = start_daemon(config, files={"till.py": TILL.format(unit="cents")})
    model_server.script(Call("refund", {"order": 7}), "Refunded.")
    async with daemon.client() as client:
        await client.start("Refund it.", session="s")
        [old] = await pending(client, "s")
        assert old.input == {"order": 7, "amount": 9000}
        rules = (MatchedRule("large", "It is over the limit."), MatchedRule("audit", "It is audit week."))
        assert (old.event.rules, old.event.note) == (rules, "")

        (daemon.folder / "till.py").write_text(TILL.format(unit="dollars"))
        daemon.signal(signal.SIGHUP)
        await eventually(lambda: daemon.logged("reloaded"))
        await client.approve(old.id)
        [new] = await pending(client, "s")
        assert new.id != old.id and not of_type(await client.log("s"), "tool_call_start")

        async with (
            running_console("127.0.0.1:0", daemon.client, own_token=TOKEN) as console,
            httpx2.AsyncClient(base_url=console, headers={"Origin": console}, trust_env=False) as http,
        ):
            await http.post("/sign-in", data={"token": TOKEN})
            page = (await http.get("/")).text
        for shown in (
            page,
            daemon.cli("approvals", "--full").stdout,
            daemon.cli("approvals", "--json").stdout,
        ):
            for words in (
                "9000",
                "over the limit",
                "audit week",
                "refund has changed since this call was approved",
            ):
                assert words in shown

        daemon.cli("approve", new.id, "--input", json.dumps({"order": 7, "amount": 90}))
        assert [result.content for result in of_type(await finished(client, "s"), "tool_result")] == [
            "90 dollars"
        ]
