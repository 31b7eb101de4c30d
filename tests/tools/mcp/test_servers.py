"""MCP servers as they really answer: with faulty lists, odd results, refusals and tools that change."""

import asyncio
import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from perdure.kernel import ImageBlock, tool_call
from perdure.tools import McpServer, McpTools
from perdure.tools.mcp import connection as mcp_connection
from perdure.tools.mcp.schemas import first_problem
from tests.tools.helpers import Worker
from tests.tools.mcp.test_tools import working

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
OBJECT = {"type": "object"}


def encoded(data):
    return base64.b64encode(data).decode()


def text(words):
    return {"type": "text", "text": words}


class Scripted(BaseHTTPRequestHandler):
    """Speaks protocol version 2025-11-25 by hand, since the library's server would not send such things."""

    def do_POST(self):
        script = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method, before = request["method"], []
        script.methods.append(method)
        if status := script.statuses.get(method, script.statuses.get("*")):
            return self.reply(status, "No.")
        if "id" not in request:
            return self.reply(202, "")
        if method == "initialize":
            about = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "s", "version": "1"}}
            result = about | {"capabilities": {"tools": {"listChanged": True}}}
        elif method == "tools/list":
            result = {"tools": script.tools, **script.paging}
        elif method == "tools/call":
            result = script.result
            if script.later_tools:
                script.tools, before = script.later_tools, [{"method": "notifications/tools/list_changed"}]
        else:
            return self.reply(400, "Not initialized.")
        messages = [{"jsonrpc": "2.0"} | it for it in [*before, {"id": request["id"], "result": result}]]
        self.reply(200, "".join(f"data: {json.dumps(it)}\n\n" for it in messages), "text/event-stream")

    def reply(self, status, body, kind="text/plain"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.tools, server.later_tools = [{"name": "go", "inputSchema": OBJECT}], None
        server.result, server.statuses, server.paging, server.methods = {"content": [text("ok")]}, {}, {}, []
        server.url = f"http://127.0.0.1:{server.server_port}/mcp"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
async def worker(server, tmp_path):
    async with working(tmp_path, s=McpServer(url=server.url, exclude_tools=("drop*",))) as worker:
        yield worker


async def offered(worker):
    tools = (await worker.events("configured"))[-1].tools
    return [tool.name.removeprefix("s.") for tool in tools if tool.name.startswith("s.")]


async def test_one_faulty_tool_does_not_lose_the_list(server, worker):
    server.tools += [
        {"name": "empty", "inputSchema": {}},
        {"name": "bare", "description": None},
        {"name": "nulls", "inputSchema": OBJECT | {"properties": [], "required": None}},
        {"name": "output", "inputSchema": OBJECT, "outputSchema": {"type": "array"}, "annotations": 3},
        {"name": "scalar", "inputSchema": {"type": "string"}},
        {"name": "go", "description": "Again.", "inputSchema": OBJECT},
        {"name": "drop_all", "inputSchema": OBJECT},
        None,
    ]
    assert [await worker.text(f"s.{name}") for name in ("go", "empty")] == ["ok", "ok"]
    assert await offered(worker) == ["bare", "empty", "go", "nulls", "output"]
    assert "no tool named" in await worker.error("s.drop_all")
    (warning,) = await worker.events("diagnostic")
    assert all(
        words in warning.message for words in ("scalar (inputSchema", "no name", "second tool named go")
    )


async def test_a_list_without_end_says_that_it_was_cut(server, worker, monkeypatch):
    monkeypatch.setattr(mcp_connection, "_PAGES_MAX", 3)
    server.paging = {"nextCursor": "more"}
    assert await worker.text("s.go") == "ok"
    assert "after the first 3 pages" in (await worker.events("diagnostic"))[0].message


async def test_a_pattern_that_python_lacks_does_not_block_a_valid_call(server, worker):
    name = {"type": "string", "pattern": r"^[\p{L}\p{N} _-]+$"}
    server.tools = [{"name": "go", "inputSchema": OBJECT | {"properties": {"name": name}}}]
    assert await worker.text("s.go", name="Zoë 名前-1") == "ok"
    assert "does not match" in await worker.error("s.go", name="Zoë!")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": r"^(?<year>\d{4})$"}, "2026"),
        ({"pattern": r"^(?!-)[\u0041-\u005A]+$"}, "AB"),
        ({"pattern": r"^\w+\s\w+$"}, "Zoë\u3000名前"),
        ({"not": {"pattern": "(?<=a)b"}}, "x"),
        ({"oneOf": [{"pattern": "(?=a)"}, {"pattern": "(?=b)"}]}, "a"),
        ({"patternProperties": {r"^\p{L}+$": {}}, "additionalProperties": False}, {"é": 1}),
        ({"multipleOf": 0.01}, 19.99),
        ({"maximum": 10, "exclusiveMaximum": True}, 5),
        ({"type": "string", "nullable": True}, None),
        ({"type": "int"}, 1),
        ({"items": [{"type": "string"}]}, ["a"]),
        ({"required": "name"}, {"name": 1}),
        ({"$ref": "#/definitions/Missing"}, 1),
        ({"$ref": "https://example.invalid/schema.json"}, 1),
    ],
    ids=str,
)
def test_what_the_validator_cannot_read_is_left_to_the_server_and_the_rest_holds(schema, value):
    whole = OBJECT | {"properties": {"a": schema, "n": {"type": "integer"}}}
    assert first_problem(whole, {"a": value, "n": 1}) == ""
    assert first_problem(whole, {"a": value, "n": "1"}) == "n: '1' is not of type 'integer'"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^(a+)+$"}, "a" * 200 + "!"),
        ({"multipleOf": 0.01}, 19.995),
        ({"not": {"pattern": "^a"}}, "a"),
        ({"exclusiveMaximum": 5}, 5),
        ({"type": "string"}, None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, 1),
    ],
    ids=range(6),
)
def test_what_the_validator_can_read_is_still_refused(schema, value):
    assert first_problem({"properties": {"a": schema}}, {"a": value}).startswith("a: ")


@pytest.mark.parametrize("label", ["image/png", "image/jpeg", "image/jpg", "application/octet-stream", None])
async def test_an_image_reaches_the_model_whatever_its_label(server, worker, label):
    server.result = {
        "content": [
            {"type": "image", "mimeType": label, "data": encoded(PNG)},
            {"type": "image", "mimeType": label, "data": f"data:image/png;base64,{encoded(PNG).rstrip('=')}"},
            {"type": "resource", "resource": {"uri": "file:///a", "mimeType": label, "blob": encoded(PNG)}},
        ]
    }
    assert (await worker.call("s.go")).images == (ImageBlock("image/png", PNG),) * 3


async def test_each_part_of_a_result_is_shown_or_said_to_be_left_out(server, worker):
    def resource(**fields):
        return {"type": "resource", "resource": {"uri": "file:///a", **fields}}

    parts = [
        ({"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="}, "(audio/wav, 4 bytes) was left out"),
        (
            {"type": "image", "mimeType": "image/tiff", "data": "SUkqAA=="},
            "(image/tiff, 4 bytes) was left out",
        ),
        ({"type": "image", "mimeType": "image/png", "data": "SUkqAA=="}, "(image/png, 4 bytes) was left out"),
        ({"type": "image", "mimeType": "image/png", "data": "A"}, "not valid base64"),
        ({"type": "image", "mimeType": "image/svg+xml", "data": encoded(b"<svg/>")}, "<svg/>"),
        (resource(text="Notes."), "file:///a:]\nNotes."),
        (resource(mimeType="text/csv", blob=encoded("é,1".encode())), "é,1"),
        (resource(mimeType="application/pdf", blob=encoded(b"%PDF")), "(application/pdf, 4 bytes) was left"),
        (
            {"type": "resource_link", "uri": "file:///b", "name": "b", "description": "Big"},
            "file:///b (b, Big)",
        ),
        ({"type": "video", "data": ""}, "type 'video' was left out"),
        ({"type": "text", "text": {"n": 1}}, '{"n":1}'),
        (text("x" * 2_000_000), "x" * 2_000_000),
    ]
    server.result = {"content": [part for part, _ in parts]}
    told = await worker.text("s.go")
    assert [words for _, words in parts if words not in told] == []


@pytest.mark.parametrize(
    ("content", "structured", "told"),
    [
        (["Found 1."], {"ids": [7]}, 'Found 1.\n{"ids":[7]}'),
        (["1"], {"count": 1, "ids": [7]}, '1\n{"count":1,"ids":[7]}'),
        (None, {"ids": []}, '{"ids":[]}'),
        (["Found."], [7], "Found.\n[7]"),
        (['{"a": 1, "b": 2}'], {"b": 2, "a": 1}, '{"a": 1, "b": 2}'),
        (["a", "b"], {"result": ["a", "b"]}, "a\nb"),
    ],
)
async def test_structured_content_is_told_once(server, worker, content, structured, told):
    server.result = {"content": content and list(map(text, content)), "structuredContent": structured}
    assert await worker.text("s.go") == told


@pytest.mark.parametrize(
    ("status", "outcome", "words"),
    [
        (401, "failed", "HTTP 401 Unauthorized. Check the credentials"),
        (403, "failed", "HTTP 403"),
        (413, "failed", "did not run"),
        (429, "failed", "HTTP 429 Too Many Requests. Try again in 7 s"),
        (408, "unknown", "unknown"),
        (502, "unknown", "unknown"),
    ],
)
async def test_a_refusal_is_a_failure_and_only_doubt_is_an_unknown_outcome(
    server, worker, status, outcome, words
):
    server.statuses = {"tools/call": status}
    result = await worker.call("s.go")
    assert result.status == outcome and words in result.content
    assert server.methods.count("tools/call") == 1


async def test_a_server_that_refuses_everything_is_reported_with_its_status(server, worker):
    assert await worker.text("s.go") == "ok"
    server.statuses = {"*": 429}
    assert "HTTP 429" in await worker.error("s.go")
    assert server.methods.count("initialize") == 1
    server.statuses = {"*": 401}
    assert "not sent" in (error := await worker.error("s.go")) and "HTTP 401" in error


async def test_a_changed_list_is_offered_at_the_next_step(server, worker):
    server.later_tools = [{"name": "next", "inputSchema": OBJECT}]
    results = await worker.run(tool_call("s.go"), tool_call("s.next"))
    assert [result.status for result in results] == ["completed"] * 2
    assert await offered(worker) == ["next"]


GROWS = """
from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("grows", log_level="CRITICAL")

@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "new", name="grown")
    await ctx.notify_tools_changed()
    return "ok"

server.run()
"""


async def test_a_server_on_the_current_protocol_is_subscribed_to(tmp_path):
    async with working(tmp_path, s=McpServer(sys.executable, ("-c", GROWS))) as worker:
        await worker.text("s.grow")
        while "grown" not in await offered(worker):
            await worker.text("task_list")


def test_the_tools_serve_one_event_loop_after_another(tmp_path, server):
    mcp = McpTools({"s": McpServer(url=server.url)})
    for _ in range(2):
        results = asyncio.run(Worker(tmp_path, middleware=[mcp]).run([tool_call("s.go") for _ in range(3)]))
        assert [result.content for result in results] == ["ok"] * 3
    asyncio.run(mcp.aclose())
