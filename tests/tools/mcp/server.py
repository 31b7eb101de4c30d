"""An MCP server for tests, on stdio or, given a port, on streamable HTTP."""

import asyncio
import json
import os
import sys

from mcp.server.mcpserver import Context, Image, MCPServer

server = MCPServer("test", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def header(name: str, ctx: Context) -> str:
    return ctx.request_context.request.headers[name]


@server.tool()
def meta(ctx: Context) -> str:
    return json.dumps({key: it for key, it in ctx.request_context.meta.items() if key.startswith("perdure/")})


@server.tool()
async def hang() -> str:
    await asyncio.Event().wait()


server.add_tool(lambda: str(os.getpid()), name="pid")
server.add_tool(lambda: os._exit(1), name="die")
server.add_tool(lambda: 1 / 0, name="fail")
server.add_tool(lambda: " ".join(os.environ), name="environment")
server.add_tool(lambda: Image(data=b"\x89PNG", format="png"), name="picture")
for name in ("a.b", "a_b", "x" * 70):
    server.add_tool((lambda text: lambda: text)(name), name=name)

if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
