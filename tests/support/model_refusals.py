"""What particular services refuse beyond the wire API's own rules, in the words that they use.

`refusing(rule, reply)` is a script. A rule takes a request, and returns an `HttpError` or nothing.
"""

import base64
import hashlib
import json
import re
import struct
from itertools import pairwise

from tests.support.model_script import HttpError


def refusing(*rules_and_reply):
    *rules, reply = rules_and_reply
    return lambda request: next(filter(None, (rule(request) for rule in rules)), reply)


def user_after_tool(request):
    """Mistral."""
    if ("tool", "user") in pairwise(message.role for message in request.messages):
        message = "Unexpected role 'user' after role 'tool'"
        body = {
            "object": "error",
            "message": message,
            "type": "invalid_request_message_order",
            "code": "3230",
        }
        return HttpError(400, body=body)


def two_of_a_role(request):
    """Gemma's chat template, on llama.cpp."""
    if any(one.role == two.role != "tool" for one, two in pairwise(request.messages)):
        return HttpError(500, "Conversation roles must alternate user/assistant/user/assistant/...")


def any_image(status=400, message="unknown variant `image_url`, expected `text`"):
    """A text-only model. The default is DeepSeek's."""
    return lambda request: any(each.images for each in request.messages) and HttpError(status, message)


def oversized_image(request):
    """Anthropic."""
    for data in re.findall(rb'"data": ?"(iVBOR[^"]+)"', request.raw):
        if max(struct.unpack(">II", base64.b64decode(data)[16:24])) > 8000:
            return HttpError(400, "At least one of the image dimensions exceed max allowed size: 8000 pixels")


def longer_than(tokens, message, status=400):
    return lambda request: (
        len(request.raw) // 4 > tokens and HttpError(status, body={"error": {"message": message}})
    )


def tools_on_chat_completions(request):
    """OpenAI, from GPT-5.4 on."""
    if request.api == "chat" and request.tool_names:
        message = (
            f"Function tools with reasoning_effort are not supported for {request.model} in "
            "/v1/chat/completions. To use function tools, use /v1/responses "
            "or set reasoning_effort to 'none'."
        )
        error = {
            "message": message,
            "type": "invalid_request_error",
            "param": "reasoning_effort",
            "code": None,
        }
        return HttpError(400, body={"error": error})


def reply_without_reasoning(request):
    """DeepSeek, in thinking mode."""
    if any(
        each["role"] == "assistant" and "reasoning_content" not in each for each in request.body["messages"]
    ):
        return HttpError(400, "The `reasoning_content` in the thinking mode must be passed back to the API.")


def unsigned_call(request):
    """Gemini 3."""
    if any(
        "extra_content" not in each["tool_calls"][0]
        for each in request.body["messages"]
        if "tool_calls" in each
    ):
        error = {
            "code": 400,
            "message": "Function call is missing a thought_signature in functionCall parts.",
        }
        return HttpError(400, body=[{"error": error}])


def bound_signature(request, messages=None):
    """The signature that Anthropic would give thinking after these messages."""
    prefix = [request.body.get("system"), request.body.get("tools"), request.body["messages"][:messages]]
    text = re.sub(r', "cache_control": \{[^}]*\}', "", json.dumps(prefix))
    return hashlib.sha256(text.encode()).hexdigest()


def stale_thinking(request):
    """Anthropic, from Claude 5.1 on."""
    binding = request.body.get("thinking", {}).get("block_binding", {})
    for index, message in enumerate(request.body["messages"]):
        signatures = {block["signature"] for block in message["content"] if block["type"] == "thinking"}
        if (
            signatures - {bound_signature(request, index)}
            and binding.get("prefix_mismatch_behavior") != "drop_block"
        ):
            problem = (
                "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
            )
            return HttpError(400, f"messages.{index}.content.0: {problem}")


def thinking_that_starts_late(request):
    """Anthropic, with a thinking budget."""
    replies = [message for message in request.messages if message.role == "assistant"]
    if (
        request.body.get("thinking", {}).get("type") == "enabled"
        and request.messages[-1].result
        and not replies[-1].thinking
    ):
        return HttpError(
            400, "When `thinking` is enabled, a final `assistant` message must start with a thinking block"
        )
