"""Turns what went wrong with a model server into a `ProviderError` of one line."""

import contextlib
import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

from perdure.kernel import CodecError, ProviderError, ProviderFault, RefusedPart
from perdure.kernel.internal import shorten

_QUOTE_CHARS_MAX = 400
_SECRET_CHARS_MIN = 8  # Anything shorter is a placeholder, and masking it would garble words.
_OVERFLOW = re.compile(
    r"context_(length|window)_exceeded|exceed_context_size|request_too_large|(prompt|input) is too long"
    r"|maximum (context|prompt|model) length|exceeds? (the )?(available |model's )?context"
    r"|context (size|window|length) (has been |is |was )?exceeded|context length of only"
    r"|greater than the context length|exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_QUOTA = re.compile(r"insufficient_quota|billing_|credit balance is too low|API usage limits", re.IGNORECASE)
# The server could not read what its model wrote, so the model is asked again.
_UNREADABLE_OUTPUT = (
    "tool_use_failed",
    "json_validate_failed",
    "output_parse_failed",
    "malformed_function_call",
    "unexpected_tool_call",
    "schema_enforcement_failed",
)
# Some servers answer 404 for an image that no model of theirs takes, and 500 for a template's complaint.
_MAY_NAME_A_PART = (400, 404, 415, 422, 500)
_SETTING = re.compile(
    r"(model|temperature|top_p|seed|stop|tools|tool_choice|reasoning(_effort)?|response_format)\b"
)
_PARTS: dict[RefusedPart, re.Pattern[str]] = {
    "pdfs": re.compile(r"\bpdf\b|file_data|input_file", re.IGNORECASE),
    "images": re.compile(r"image|(?<![a-z])vision|multi-?modal", re.IGNORECASE),
    "reasoning": re.compile(r"thinking|reasoning|signature|encrypted|tool.?(call|use).?id", re.IGNORECASE),
    "roles": re.compile(r"\broles?\b|alternat|function (call|response) turn", re.IGNORECASE),
}
# An error inside a stream has no status of its own. One that is not listed stands for 500.
_STATUS_OF_KIND = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "model_context_window_exceeded": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "model_not_found": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "timeout_error": 504,
    "overloaded_error": 529,
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where a model is served, and how to speak of its failures. No message holds the key."""

    model_id: str
    base_url: str = field(repr=False)
    key: str = field(repr=False)
    key_source: str
    unreachable_remedy: str
    unknown_model_remedy: str
    other_secrets: tuple[str, ...] = field(default=(), repr=False)

    def check_key(self, *, is_required: bool) -> None:
        if is_required and not self.key:
            raise ProviderError(
                f"{self.model_id} needs an API key. Set {self.key_source} where the agent runs. "
                "A daemon also reads the .env file beside its config."
            )
        if not (self.key.isascii() and self.key.isprintable()):
            raise ProviderError(
                f"The key in {self.key_source} holds characters that no key has. Copy it again."
            )

    def unreachable(self, error: BaseException) -> ProviderError:
        cause = str(error)
        while inner := error.__cause__:
            error, cause = inner, str(inner) or cause
        return self.broken(f"could not be reached or hung up ({cause.rstrip('.')})", self.unreachable_remedy)

    def broken(self, what: str, remedy: str = "") -> ProviderError:
        """The connection failed in the way that `what` says."""
        return ProviderError(self.line(what, remedy), fault="connection")

    def refused(
        self, body: object, status: int | None = None, headers: Mapping[str, str] | None = None
    ) -> ProviderError | CodecError:
        """The server reported an error: with an HTTP `status`, or without one inside a stream."""
        error = _innermost_error(body)
        message = str(error.get("message") or error.get("detail") or body or "no reason given")
        if upstream := _upstream_error(error):  # A gateway's own words say only that its provider failed.
            message = f"{message}: {upstream.get('message') or upstream}"
            error = upstream | error | {"type": f"{upstream.get('type')} {upstream.get('code')}"}
        if error.get("code") in _UNREADABLE_OUTPUT:
            return CodecError(self._masked(message), str(error.get("failed_generation") or ""))
        what = f"answered {status}" if status else "failed in mid-stream"
        status = status or _status_in_stream(error)
        words = f"{error.get('type')} {error.get('code')} {message}"
        if name := self.model_id.partition(":")[2]:  # A name such as llama3.2-vision is no cause.
            words = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "", words)
        fault: ProviderFault = "response"
        if status == 402 or _QUOTA.search(words):
            fault = "quota"
        elif status == 413 or (status != 429 and _OVERFLOW.search(words)):
            fault = "overflow"
        return ProviderError(
            self.line(f"{what}: {message}", self._remedy(status, fault, message)),
            status,
            fault=fault,
            retry_after_s=_retry_after_s(headers or {}),
            should_retry={"true": True, "false": False}.get((headers or {}).get("x-should-retry", "")),
            refused_part=_refused_part(status, error.get("param"), words) if fault == "response" else "",
        )

    def _remedy(self, status: int, fault: ProviderFault, message: str) -> str:
        if fault == "quota":
            return "Add credit to the account or raise its limit."
        if fault == "overflow":
            return "Set context_window to the model's real window, or shorten the input."
        if status in (401, 403):
            return f"Check the key in {self.key_source}." if self.key else f"Set {self.key_source}."
        if status == 404:
            return self.unknown_model_remedy
        if "v1/responses" in message:
            return "Remove seed, and give base_url the address of the Responses API."
        if "does not support tools" in message or "enable-auto-tool-choice" in message:
            return 'Set codec = "json" for this model.'
        return ""

    def line(self, what: str, remedy: str = "") -> str:
        """One line that names the model and its server, and says `what` it did."""
        words = "".join(
            char if char.isprintable() else " " for char in shorten(self._masked(what), _QUOTE_CHARS_MAX)
        ).split()
        return f"{self.model_id} at {self.base_url} {' '.join(words).rstrip('.')}. {remedy}".rstrip()

    def _masked(self, text: str) -> str:
        for secret in self.key, *self.other_secrets:
            if len(secret) >= _SECRET_CHARS_MIN:
                text = text.replace(secret, "[key]")
        return text


def _innermost_error(body: object) -> dict[str, Any]:
    if isinstance(body, list) and body:  # As Gemini sends it.
        body = body[0]
    while isinstance(body, dict) and body.get("error"):
        if isinstance(body["error"], str) and body.get("message"):
            break
        body = body["error"]
    return body if isinstance(body, dict) else {"message": body}


def _upstream_error(error: dict[str, Any]) -> dict[str, Any]:
    metadata = error.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    with contextlib.suppress(TypeError, ValueError):  # It is JSON text, plain text or an object.
        raw = json.loads(raw)  # type: ignore[arg-type]
    return _innermost_error(raw) if raw else {}


def _refused_part(status: int, field: object, words: str) -> RefusedPart:
    if status not in _MAY_NAME_A_PART:
        return ""
    if isinstance(field, str) and _SETTING.match(field):
        return "settings"
    return next((part for part, pattern in _PARTS.items() if pattern.search(words)), "")


def _status_in_stream(error: dict[str, Any]) -> int:
    code, kind = str(error.get("code")), str(error.get("type"))
    for status in code, str(error.get("status_code")):
        if re.fullmatch("[45][0-9][0-9]", status):
            return int(status)
    return _STATUS_OF_KIND.get(code) or _STATUS_OF_KIND.get(kind, 500)


def _retry_after_s(headers: Mapping[str, str]) -> float | None:
    for name, units_per_s in ("retry-after-ms", 1000), ("retry-after", 1):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(wait := float(headers[name])):
                return max(wait / units_per_s, 0.0)
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(), 0.0)
    return None
