"""Mends a server's lists before the MCP library reads them, since one bad item would lose them whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from perdure.kernel.internal import dump_json, shorten

if TYPE_CHECKING:
    from mcp.types import ListToolsResult

_LEFT_OUT = "perdure/leftOut"
_UNLABELLED = "application/octet-stream"
_USED_IN_A_BLOCK = ("type", "text", "data", "mimeType", "resource", "uri", "name", "description")


async def repair_results(message: Any, call_next: Callable[[Any], Any]) -> dict[str, Any]:
    """Middleware for the library's client."""
    result: dict[str, Any] = await call_next(message)

    def fault_in(changes: dict[str, Any]) -> str:
        return _fault(message.method, message.context.protocol_version, result | changes)

    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        tools, left_out = [], []
        for tool in map(_plain_tool, result["tools"]):
            if fault := "it has no name" if not tool["name"] else fault_in({"tools": [tool]}):
                left_out.append((str(tool["name"] or "a tool"), fault))
            else:
                tools.append(tool)
        return result | {"tools": tools, "_meta": {_LEFT_OUT: left_out}}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete" and fault_in({}):
        result = {key: value for key, value in result.items() if value is not None and key != "_meta"}
        given, extra = result.get("content", []), []
        if fault_in({"content": []}) and "structuredContent" in result:  # Older versions take only an object.
            extra = [{"type": "text", "text": dump_json(result.pop("structuredContent"))}]
        blocks = map(_plain_block, given if isinstance(given, list) else [given])
        return result | {
            "content": [_note(it) if fault_in({"content": [it]}) else it for it in blocks] + extra
        }
    return result


def left_out_of(page: ListToolsResult) -> list[tuple[str, str]]:
    """The names of the tools that could not be mended, and their faults."""
    return [(name, fault) for name, fault in (page.meta or {}).get(_LEFT_OUT, ())]


def _fault(method: str, version: str, result: dict[str, Any]) -> str:
    from mcp_types.methods import validate_server_result
    from pydantic import ValidationError

    try:
        validate_server_result(method, version, result)
    except ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc'][2:]))}: {first['msg']}"
    return ""


def _plain_tool(tool: object) -> dict[str, Any]:
    """Only what perdure uses, so that a fault in the rest does not matter."""
    given = tool if isinstance(tool, dict) else {}
    if isinstance(schema := given.get("inputSchema") or {}, dict):
        schema = {key: value for key, value in schema.items() if value is not None}
        if "object" in str(schema.get("type", "object")):
            schema["type"] = "object"
        if schema.get("properties") == []:  # As PHP writes an empty object.
            schema["properties"] = {}
    return {
        "name": given.get("name"),
        "description": str(given.get("description") or ""),
        "inputSchema": schema,
    }


def _plain_block(block: object) -> dict[str, Any]:
    if not isinstance(block, dict):
        return {"type": "text", "text": block if isinstance(block, str) else dump_json(block)}
    plain = {key: block[key] for key in _USED_IN_A_BLOCK if block.get(key) is not None}
    if plain.get("type") == "text" and not isinstance(plain.get("text"), str):
        plain["text"] = dump_json(plain.get("text"))
    return ({"name": ""} if plain.get("type") == "resource_link" else {"mimeType": _UNLABELLED}) | plain


def _note(block: dict[str, Any]) -> dict[str, Any]:
    kind = shorten(str(block.get("type")), 50)
    return {"type": "text", "text": f"[Content of type {kind!r} was left out: it is not valid MCP.]"}
