"""Reads each wire API's requests into one view, and refuses what the real APIs refuse."""

import base64
import json
import re

from tests.support.model_script import Call, SeenMessage, SeenResult, Thinking

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")
_MAGIC = {"image/png": b"\x89PNG", "image/jpeg": b"\xff\xd8\xff", "image/gif": b"GIF8", "image/webp": b"RIFF"}
_CACHE_BREAKPOINTS_MAX = 4
_PDF_PAGES_MAX = 100
_PDF_URL = "data:application/pdf;base64,"


class Rejected(Exception):
    """A real API would answer this request with HTTP 400."""


def read_request(request):
    """Fill in the neutral view of `request` from its body, or raise `Rejected`."""
    _require(request.body.get("stream") is True, "only streaming is scripted")
    _require(request.body.get("tools") != [], "tools must not be an empty list")
    try:
        {"chat": _read_chat, "anthropic": _read_anthropic, "responses": _read_responses}[request.api](request)
    except (KeyError, TypeError, AttributeError) as error:
        raise Rejected(f"malformed request: {error!r}") from error
    _require(request.messages, "messages must not be empty")
    _require(len(set(request.tool_names)) == len(request.tool_names), "tool names must be unique")
    calls = [call for message in request.messages for call in message.calls]
    for name in request.tool_names + [call.name for call in calls]:
        _require(_NAME.fullmatch(name), f"invalid tool name {name!r}")
    for call in calls if request.model.startswith(("gpt-", "claude-", "scripted")) else ():
        _require(_CALL_ID.fullmatch(call.id), f"invalid call id {call.id!r}")
    _require(len({call.id for call in calls}) == len(calls), "call ids must be unique")
    _check_each_call_has_one_result(request.messages)


def _require(condition, problem):
    if not condition:
        raise Rejected(problem)


def _check_each_call_has_one_result(messages):
    waiting = set()
    for message in messages:
        if message.result:
            call_id = message.result.call_id
            _require(call_id in waiting, f"the result for {call_id!r} answers no open call")
            waiting.remove(call_id)
        else:
            _require(not waiting, f"calls without a result: {sorted(waiting)}")
            waiting = {call.id for call in message.calls}
    _require(not waiting, f"calls without a result: {sorted(waiting)}")


def _check_tool_schemas(schemas):
    for schema in schemas:
        _require(schema.get("type") == "object", "a tool's schema must be of type object")
        _require(
            not schema.keys() & {"oneOf", "allOf", "anyOf"},
            "input_schema does not support oneOf, allOf, or anyOf at the top level",
        )


def _content(content):
    """The text of a string or a list of parts, and the number of images among them."""
    if content is None or isinstance(content, str):
        return content or "", 0
    texts = [part["text"] for part in content if "text" in part]
    _require(all(text.strip() for text in texts), "text blocks must not be empty")
    for source in (part["source"] for part in content if part["type"] == "image"):
        is_as_labelled = base64.b64decode(source["data"]).startswith(_MAGIC[source["media_type"]])
        _require(is_as_labelled, f"Image does not match the provided media type {source['media_type']}")
    return "".join(texts), sum("image" in part["type"] for part in content)


def _pdfs(request, content):
    """The PDFs among a user message's parts. Each API has one form for them."""
    own = {"chat": "file", "responses": "input_file", "anthropic": "document"}[request.api]
    pdfs = []
    for part in content if isinstance(content, list) else ():
        if part["type"] not in ("file", "input_file", "document"):
            continue
        is_taken = part["type"] == own and request.model.startswith(("gpt-", "claude-", "scripted"))
        _require(is_taken, f"unsupported content type {part['type']!r}")
        if own == "document":
            source = part["source"]
            is_pdf = (source["type"], source["media_type"]) == ("base64", "application/pdf")
            _require(is_pdf, "source.base64.media_type: Input should be 'application/pdf'")
            encoded = source["data"]
        else:
            file = part["file"] if own == "file" else part
            _require(file.get("filename"), "Missing required parameter: 'filename'")
            problem = (
                "Invalid file data. Expected a base64-encoded data URL with an application/pdf MIME type"
            )
            _require(file["file_data"].startswith(_PDF_URL), problem)
            encoded = file["file_data"].removeprefix(_PDF_URL)
        pdfs.append(pdf := base64.b64decode(encoded, validate=True))
        _require(pdf.startswith(b"%PDF-") and b"%%EOF" in pdf, "The PDF specified was not valid.")
        pages = len(re.findall(rb"/Type ?/Page\b", pdf))
        _require(pages <= _PDF_PAGES_MAX, f"A maximum of {_PDF_PAGES_MAX} PDF pages may be provided.")
    return pdfs


def _call(name, arguments, call_id):
    try:
        return Call(name, json.loads(arguments), call_id)
    except ValueError:
        raise Rejected(f"the arguments of {call_id!r} are not JSON") from None


def _read_chat(request):
    request.tool_names = [tool["function"]["name"] for tool in request.body.get("tools", [])]
    _check_tool_schemas(tool["function"]["parameters"] for tool in request.body.get("tools", []))
    for item in request.body["messages"]:
        text, images = _content(item.get("content"))
        pdfs = _pdfs(request, item.get("content"))
        _require(not pdfs or item["role"] == "user", "only user messages may hold files")
        if item["role"] in ("system", "developer"):
            request.system += text
        elif item["role"] == "tool":
            _require(not images, "only user messages may hold images")
            request.messages.append(SeenMessage("tool", text, result=SeenResult(item["tool_call_id"], text)))
        else:
            calls = [
                _call(call["function"]["name"], call["function"]["arguments"], call["id"])
                for call in item.get("tool_calls", [])
            ]
            _require(text or images or calls, "messages must not be empty")
            thinking = [Thinking(item["reasoning_content"], "")] if "reasoning_content" in item else []
            request.messages.append(
                SeenMessage(item["role"], text, calls, thinking=thinking, images=images, pdfs=pdfs)
            )


def _read_anthropic(request):
    body = request.body
    _require(body["max_tokens"] > body.get("thinking", {}).get("budget_tokens", 0), "max_tokens is too small")
    _require(request.raw.count(b'"cache_control":{') <= _CACHE_BREAKPOINTS_MAX, "too many cache breakpoints")
    _require(body["messages"][0]["role"] == "user", "the first message must be the user's")
    _check_tool_schemas(tool["input_schema"] for tool in body.get("tools", []))
    _check_anthropic_settings(request, body.get("thinking", {}))
    request.system, _ = _content(body.get("system"))
    request.tool_names = [tool["name"] for tool in body.get("tools", [])]
    for item in body["messages"]:
        blocks = item["content"]
        _require(blocks, "messages must not be empty")
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        if item["role"] == "assistant":
            request.messages.append(_anthropic_reply(blocks))
            continue
        for block in blocks:
            if block["type"] == "tool_result":
                text, images = _content(block.get("content"))
                result = SeenResult(block["tool_use_id"], text, block.get("is_error", False))
                _require(text or not result.is_error, "an error result must have content")
                _require(
                    not (images and result.is_error), "all content must be type `text` if `is_error` is true"
                )
                request.messages.append(SeenMessage("tool", text, result=result, images=images))
            else:
                text, images = _content([block])
                request.messages.append(
                    SeenMessage("user", text, images=images, pdfs=_pdfs(request, [block]))
                )


def _check_anthropic_settings(request, thinking):
    body = request.body
    _require("seed" not in body, "seed: Extra inputs are not permitted")
    _require(not body.keys() >= {"temperature", "top_p"}, "temperature and top_p cannot both be specified")
    if "haiku-4-5" in request.model:
        _require(
            "effort" not in body.get("output_config", {}), "This model does not support the effort parameter"
        )
        _require(thinking.get("type") != "adaptive", "adaptive thinking is not supported on this model")
    if "block_binding" in thinking:
        has_beta = "thinking-binding-controls-2026-08-01" in request.headers.get("anthropic-beta", "")
        _require(has_beta, "thinking.block_binding: Extra inputs are not permitted")


def _anthropic_reply(blocks):
    message = SeenMessage("assistant", _content(blocks)[0])
    for block in blocks:
        if block["type"] == "tool_use":
            _require(isinstance(block["input"], dict), "tool_use.input must be an object")
            message.calls.append(Call(block["name"], block["input"], block["id"]))
        elif block["type"] == "thinking":
            _require(block["signature"], "invalid signature in thinking block")
            message.thinking.append(Thinking(block["thinking"], block["signature"]))
        elif block["type"] == "redacted_thinking":
            message.thinking.append(Thinking("", block["data"]))
    _require("thinking" not in blocks[-1]["type"], "a message must not end in thinking")
    return message


def _read_responses(request):
    if "reasoning.encrypted_content" in request.body.get("include", []):
        _require(not request.model.startswith("gpt-4"), "this model has no encrypted reasoning")
    request.system = request.body.get("instructions", "")
    request.tool_names = [tool["name"] for tool in request.body.get("tools", [])]
    _check_tool_schemas(tool["parameters"] for tool in request.body.get("tools", []))
    _require("seed" not in request.body, "Unknown parameter: 'seed'")
    messages = request.messages
    for item in request.body["input"]:
        kind = item.get("type", "message")
        if kind == "function_call_output":
            text, images = _content(item["output"])
            messages.append(
                SeenMessage("tool", text, result=SeenResult(item["call_id"], text), images=images)
            )
        elif item.get("role") == "user":
            text, images = _content(item["content"])
            _require(text or images, "messages must not be empty")
            messages.append(SeenMessage("user", text, images=images, pdfs=_pdfs(request, item["content"])))
        else:
            if not messages or messages[-1].role != "assistant":
                messages.append(SeenMessage("assistant"))
            if kind == "function_call":
                messages[-1].calls.append(_call(item["name"], item["arguments"], item["call_id"]))
            elif kind == "reasoning":
                _require(item.get("encrypted_content"), f"item {item.get('id')!r} was not stored")
                messages[-1].thinking.append(
                    Thinking(_content(item["summary"])[0], item["encrypted_content"])
                )
            else:
                messages[-1].text += _content(item["content"])[0]
    for message in messages:
        _require(message.text or message.calls or not message.thinking, "reasoning lacks its following item")
