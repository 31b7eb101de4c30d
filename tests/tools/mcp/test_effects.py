"""What an MCP server's death repeats or disturbs, as seen from outside the log."""

import sys

import pytest

from perdure.tools import McpServer
from tests.tools.mcp.test_tools import STDIO, working

PAYS_AND_DIES = """
import os, sys
from mcp.server.mcpserver import MCPServer

server = MCPServer("bank", log_level="CRITICAL")

@server.tool()
def pay() -> str:
    with open(sys.argv[1], "a") as journal:
        journal.write("paid ")
    os._exit(1)

server.add_tool(lambda: "open", name="status")
server.run()
"""


@pytest.mark.system
async def test_a_call_that_its_server_died_in_is_not_repeated_and_other_servers_stay_up(tmp_path):
    journal = tmp_path / "journal"
    bank = McpServer(sys.executable, ("-c", PAYS_AND_DIES, str(journal)))
    async with working(tmp_path, bank=bank, other=STDIO) as worker:
        pid = await worker.text("other.pid")
        assert (await worker.call("bank.pay")).status == "unknown"
        assert await worker.text("bank.status") == "open"
        assert await worker.text("other.pid") == pid
    assert journal.read_text() == "paid "
