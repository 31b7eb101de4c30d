"""Writes one scripted reply as the events of each wire API. Each method yields the events to send."""

import json

from tests.support.model_script import HttpError


class _Wire:
    overflow: HttpError

    def __init__(self, request, reply_id, usage):
        self.request = request
        self.id = reply_id
        self.usage = usage
        self.index = -1
        self.in_text = False

    def encode(self, event):
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()

    @staticmethod
    def error_body(error):
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code}}


def _halves(text):
    return text[: len(text) // 2], text[len(text) // 2 :]


class ChatWire(_Wire):
    """OpenAI Chat Completions."""

    overflow = HttpError(
        400, "This model's maximum context length is 8192 tokens.", "context_length_exceeded"
    )

    def encode(self, event):
        return f"data: {json.dumps(event)}\n\n".encode()

    def _chunk(self, delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return {
            "id": self.id,
            "object": "chat.completion.chunk",
            "model": self.request.model,
            "choices": [choice],
        }

    def start(self):
        yield self._chunk({"role": "assistant", "content": ""})

    def text(self, text):
        yield self._chunk({"content": text})

    def thinking(self, step):
        yield self._chunk({"reasoning_content": step.text})

    def call(self, step, call_id):
        self.index += 1
        function = {"name": step.name, "arguments": ""}
        opening = {"index": self.index, "id": call_id, "type": "function", "function": function}
        yield self._chunk({"tool_calls": [opening]})
        for piece in _halves(step.arguments):
            yield self._chunk({"tool_calls": [{"index": self.index, "function": {"arguments": piece}}]})

    def error(self, step):
        yield {"error": {"message": step.message, "code": step.status}}

    def end(self, finish):
        yield self._chunk({}, "content_filter" if finish == "refusal" else finish)
        if self.request.body.get("stream_options", {}).get("include_usage"):
            usage = {
                "prompt_tokens": self.usage.input_tokens,
                "completion_tokens": self.usage.output_tokens,
                "prompt_tokens_details": {
                    "cached_tokens": self.usage.cache_read_tokens,
                    "cache_write_tokens": self.usage.cache_write_tokens,
                },
            }
            yield self._chunk({}) | {"choices": [], "usage": usage}
        yield b"data: [DONE]\n\n"


_ANTHROPIC_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_ANTHROPIC_STOPS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}


class AnthropicWire(_Wire):
    """Anthropic Messages."""

    overflow = HttpError(400, "prompt is too long: 210000 tokens > 200000 maximum")

    @staticmethod
    def error_body(error):
        kind = _ANTHROPIC_ERRORS.get(error.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}

    def _open(self, block):
        yield from self._end_text()
        self.index += 1
        yield {"type": "content_block_start", "index": self.index, "content_block": block}

    def _delta(self, kind, **fields):
        return {"type": "content_block_delta", "index": self.index, "delta": {"type": kind, **fields}}

    def _stop(self):
        return {"type": "content_block_stop", "index": self.index}

    def _end_text(self):
        if self.in_text:
            self.in_text = False
            yield self._stop()

    def start(self):
        read, written = self.usage.cache_read_tokens, self.usage.cache_write_tokens
        usage = {
            "input_tokens": self.usage.input_tokens - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": 1,
        }
        message = {"id": self.id, "type": "message", "role": "assistant", "model": self.request.model}
        yield {"type": "message_start", "message": message | {"content": [], "usage": usage}}
        yield {"type": "ping"}

    def text(self, text):
        if not self.in_text:
            yield from self._open({"type": "text", "text": ""})
            self.in_text = True
        yield self._delta("text_delta", text=text)

    def thinking(self, step):
        if step.text:
            yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta("thinking_delta", thinking=step.text)
            if step.signature:
                yield self._delta("signature_delta", signature=step.signature)
        else:
            yield from self._open({"type": "redacted_thinking", "data": step.signature})
        yield self._stop()

    def call(self, step, call_id):
        yield from self._open({"type": "tool_use", "id": call_id, "name": step.name, "input": {}})
        for piece in [""] if step.input == {} else _halves(step.arguments):
            yield self._delta("input_json_delta", partial_json=piece)
        yield self._stop()

    def error(self, step):
        yield self.error_body(step)

    def end(self, finish):
        yield from self._end_text()
        usage = {"input_tokens": None, "output_tokens": self.usage.output_tokens}
        delta = {"stop_reason": _ANTHROPIC_STOPS.get(finish, finish)}
        yield {"type": "message_delta", "delta": delta, "usage": usage}
        yield {"type": "message_stop"}


class ResponsesWire(_Wire):
    """OpenAI Responses."""

    overflow = HttpError(
        400, "Your input exceeds the context window of this model.", "context_length_exceeded"
    )

    def __init__(self, *args):
        super().__init__(*args)
        self.output = []

    def _event(self, kind, **fields):
        return {"type": f"response.{kind}", "output_index": len(self.output) - 1, **fields}

    def _open(self, item):
        yield from self._end_text()
        self.output.append({"id": f"item_{self.id}_{len(self.output)}", **item})
        yield self._event("output_item.added", item=self.output[-1])

    def _done(self, **fields):
        self.output[-1].update(fields)
        return self._event("output_item.done", item=self.output[-1])

    def _end_text(self):
        if self.in_text:
            self.in_text = False
            yield self._done(status="completed")

    def _response(self, status, **fields):
        response = {"id": self.id, "model": self.request.model, "status": status, "output": self.output}
        return {"type": f"response.{status}", "response": response | fields}

    def start(self):
        yield self._response("in_progress") | {"type": "response.created"}

    def text(self, text):
        if not self.in_text:
            yield from self._open({"type": "message", "role": "assistant", "content": []})
            self.output[-1]["content"].append({"type": "output_text", "text": "", "annotations": []})
            self.in_text = True
        self.output[-1]["content"][0]["text"] += text
        yield self._event("output_text.delta", content_index=0, delta=text)

    def thinking(self, step):
        yield from self._open({"type": "reasoning", "summary": []})
        if step.text:
            yield self._event("reasoning_summary_text.delta", summary_index=0, delta=step.text)
        was_asked_for = "reasoning.encrypted_content" in self.request.body.get("include", [])
        summary = [{"type": "summary_text", "text": step.text}] if step.text else []
        yield self._done(summary=summary, encrypted_content=step.signature if was_asked_for else None)

    def call(self, step, call_id):
        yield from self._open(
            {"type": "function_call", "call_id": call_id, "name": step.name, "arguments": ""}
        )
        for piece in _halves(step.arguments):
            yield self._event("function_call_arguments.delta", delta=piece)
        yield self._done(arguments=step.arguments, status="completed")

    def error(self, step):
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(step.status, "server_error")
        yield self._response("failed", error={"code": code, "message": step.message})

    def end(self, finish):
        yield from self._end_text()
        usage = {
            "input_tokens": self.usage.input_tokens,
            "output_tokens": self.usage.output_tokens,
            "input_tokens_details": {
                "cached_tokens": self.usage.cache_read_tokens,
                "cache_write_tokens": self.usage.cache_write_tokens,
            },
        }
        if reason := {"length": "max_output_tokens", "refusal": "content_filter"}.get(finish):
            yield self._response("incomplete", incomplete_details={"reason": reason}, usage=usage)
        else:
            yield self._response("completed", usage=usage)


WIRES = {"chat": ChatWire, "anthropic": AnthropicWire, "responses": ResponsesWire}
