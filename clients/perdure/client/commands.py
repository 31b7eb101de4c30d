"""The requests that can go either in a call of their own or on a conversation's stream."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, TypeVar

from perdure.client.connection import build, command_id_or_new, session_or_new
from perdure.client.errors import ClientError
from perdure.kernel import Always, Done, ImageBlock, Input, RefusedError, SteerMode
from perdure.kernel.internal import (
    checked_labels,
    clean_text,
    parse_json,
    require_user_input,
    shorten,
    to_message,
)
from perdure.v1 import approvals_pb2, events_pb2, runs_pb2
from perdure.wire import to_proto

IfBusy: TypeAlias = Literal[SteerMode, "reject"]
Until: TypeAlias = Literal["done", "waiting"]
Arguments: TypeAlias = Mapping[str, Any] | str
"""A JSON object, as a mapping or as JSON text."""

_Input = TypeVar("_Input", runs_pb2.RunRequest, runs_pb2.SendRequest)


def input_request(
    cls: type[_Input],
    input: Input,
    session: str | None,
    agent: str,
    if_busy: IfBusy,
    command_id: str | None,
    output: Any = None,
) -> _Input:
    require_user_input(message := to_message(input))
    command_id = command_id_or_new(command_id)
    return build(
        cls,
        session=session_or_new(session, command_id),
        agent=agent,
        text=message.text,
        images=[to_proto(b, events_pb2.ImageBlock) for b in message.content if isinstance(b, ImageBlock)],
        documents=[to_proto(document, events_pb2.DocumentBlock) for document in message.documents],
        output_schema=_schema_text(output),
        if_busy=if_busy,
        command_id=command_id,
    )


def ends_at_a_wait(until: Until) -> bool:
    if until not in ("done", "waiting"):
        raise RefusedError("invalid", f"until is 'done' or 'waiting', not {until!r}")
    return until == "waiting"


def _schema_text(output: Any) -> str:
    """`output` is a JSON Schema, or any type that pydantic can validate."""
    if output is None or isinstance(output, Mapping):
        return "" if output is None else json_value(dict(output))
    if isinstance(output, str):
        raise RefusedError("invalid", "output is a type, or a JSON Schema as a mapping, and not text")
    from pydantic import PydanticUserError, TypeAdapter

    try:
        return json_value(TypeAdapter(output).json_schema())
    except PydanticUserError as error:
        raise RefusedError("invalid", f"output cannot be written as a JSON Schema: {error.message}") from None


def parsed_output(done: Done, output: Any, session: str) -> Any:
    """A run's typed answer. The daemon checked the schema, but could not run a type's own validators."""
    if done.reason != "stop" or (output is None and not done.typed):
        return None
    if not done.typed:
        raise ClientError(f"The daemon did not hold the answer in {session} to its schema. Upgrade it.")
    try:
        if output is None or isinstance(output, Mapping):
            return parse_json(done.text)
        from pydantic import TypeAdapter

        return TypeAdapter(output).validate_json(done.text)
    except ValueError as error:
        raise ClientError(
            f"The answer in {session} does not fit its type: {shorten(str(error), 500)}"
        ) from error


def json_text(value: Arguments | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(dict(value), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise RefusedError("invalid", f"the arguments cannot be written as JSON: {error}") from None


def json_value(data: object) -> str:
    """Any value as JSON text. A string is a value too, and is not read as JSON."""
    try:
        return clean_text(json.dumps(data, allow_nan=False, ensure_ascii=False, separators=(",", ":")))
    except (TypeError, ValueError, RecursionError) as error:
        raise RefusedError("invalid", f"the data cannot be written as JSON: {error}") from None


class Answers(ABC):
    """Ways to close a request. The first answer wins: a later one is refused with the code `answered`."""

    @abstractmethod
    async def _answer(self, request: approvals_pb2.AnswerRequest) -> int:
        """Send the answer, and return its `seq`."""

    async def approve(
        self, id: str, *, input: Arguments | None = None, always: Always = "", command_id: str | None = None
    ) -> int:
        """Allow a call, with `input` in place of its arguments if given, and return the answer's `seq`.

        `always` also allows this exact "call", or any call of this "tool", for the rest of the session.
        For an unknown outcome this runs the call again; for a budget it raises the caps.
        """
        if not isinstance(always, str):
            raise RefusedError("invalid", f"always is one of 'call', 'tool', not {always!r}")
        if input == "":  # To the daemon, no arguments means the unedited call.
            raise RefusedError("invalid", "the input is empty; leave it out to approve the call as it is")
        return await self._close(id, True, "", command_id, json_text(input), always)

    async def deny(self, id: str, reason: str = "", *, command_id: str | None = None) -> int:
        """Deny a call or decline a question. The model reads `reason`."""
        return await self._close(id, False, reason, command_id)

    async def answer(self, id: str, text: str, *, failed: bool = False, command_id: str | None = None) -> int:
        """Answer a question, or give the real result of an unknown outcome, which may be that it `failed`."""
        if not text.strip():  # With no text, the call of an unknown outcome would run again.
            raise RefusedError("invalid", "the answer is empty")
        return await self._close(id, True, text, command_id, failed=failed)

    async def _close(
        self,
        id: str,
        allow: bool,
        text: str,
        command_id: str | None,
        arguments: str = "",
        always: str = "",
        failed: bool = False,
    ) -> int:
        request = build(
            approvals_pb2.AnswerRequest,
            id=id,
            allow=allow,
            text=text,
            arguments=arguments,
            always=always,
            failed=failed,
            command_id=command_id_or_new(command_id),
        )
        return await self._answer(request)


def describe(
    request: Any, context: Mapping[str, Any] | None, labels: Mapping[str, str] | None, title: str
) -> None:
    """Add to a request what it says of a new session."""
    checked_labels(labels or {})
    request.context, request.title = json_value(dict(context)) if context else "", clean_text(title)
    request.labels.update(labels or {})
