"""What a UI posts, in the daemon's terms."""

import base64
import hashlib
import json
import mimetypes
import re

from ag_ui import core as ag
from pydantic import ValidationError

from perdure.client import RefusedError
from perdure.kernel import DocumentBlock, ImageBlock, Message, TextBlock
from perdure.kernel.internal import clean_text, shorten

BODY_BYTES_MAX = 32_000_000
ENTRIES_MAX = {"messages": 50_000, "tools": 1000, "context": 10_000, "resume": 1000}
CONTEXT_CHARS_MAX = 64_000


def parse_input(body: bytearray) -> ag.RunAgentInput:
    try:
        posted = json.loads(body)
        _check_lengths(posted)
        # Half an emoji is valid in a browser's JSON. Refusing it would close its thread for good.
        text = clean_text(json.dumps(posted, ensure_ascii=False))
    except (ValueError, RecursionError) as error:
        raise RefusedError("invalid", f"the body is not JSON: {error}") from None
    try:
        given = ag.RunAgentInput.model_validate_json(text)
    except ValidationError as error:
        raise invalid("the body is not a RunAgentInput", error) from None
    if not given.thread_id:  # The client would make up a session that the UI could never name again.
        raise RefusedError("invalid", "threadId is empty")
    return given


def _check_lengths(posted: object) -> None:
    """Before validation, which holds up the daemon's event loop for as long as the lists are."""
    for name, most in ENTRIES_MAX.items():
        entries = posted.get(name) if isinstance(posted, dict) else None
        if isinstance(entries, list) and len(entries) > most:
            raise RefusedError("invalid", f"{name} has {len(entries)} entries, over the limit of {most}")


def invalid(what: str, error: ValidationError) -> RefusedError:
    first = error.errors()[0]
    place = shorten(".".join(map(str, first["loc"])), 100)
    return RefusedError("invalid", ": ".join(filter(None, [what, place, shorten(first["msg"], 200)])))


def command_id_of(message: ag.UserMessage) -> str:
    """Follows from the message, since a UI that tries again often does so under a new `runId`."""
    return "agui-" + digest(message.model_dump_json(include={"id", "content"}))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def seq_of(message_id: str, session: str) -> int | None:
    """The event behind a message that came from this endpoint. The UI's own messages have none."""
    match = re.fullmatch(re.escape(session) + "#([0-9]{1,9})", message_id)
    return int(match[1]) if match else None


def made_up_results(given: ag.RunAgentInput) -> list[str]:
    """The ids of the results that the UI itself has written for calls that it was only shown."""
    replies = [each for each in given.messages if seq_of(each.id, given.thread_id)]
    calls = {call.id for each in replies for call in getattr(each, "tool_calls", None) or ()}
    results = (each for each in given.messages if isinstance(each, ag.ToolMessage))
    return [
        it.id for it in results if it.tool_call_id in calls and not it.id.startswith(f"{given.thread_id}#")
    ]


def context_of(given: ag.RunAgentInput) -> list[dict[str, str]]:
    entries = [{"description": each.description, "value": each.value} for each in given.context or ()]
    if (size := len(json.dumps(entries, ensure_ascii=False))) > CONTEXT_CHARS_MAX:
        raise RefusedError("invalid", f"context has {size} characters, over the limit of {CONTEXT_CHARS_MAX}")
    return entries


def replaced_id(given: ag.RunAgentInput) -> str:
    """The message that the application says it is editing or regenerating, if it says so."""
    props = given.forwarded_props
    id = props.get("replaces", "") if isinstance(props, dict) else ""
    if not isinstance(id, str):
        raise RefusedError("invalid", "forwardedProps.replaces is the id of a message")
    return id


def to_kernel(message: ag.UserMessage | ag.ToolMessage) -> Message:
    if isinstance(message.content, str):
        return Message.user(message.content)
    texts = [part.text for part in message.content if isinstance(part, ag.TextPart)]
    files = [_file(part) for part in message.content if not isinstance(part, ag.TextPart)]
    return Message.user(TextBlock("\n".join(texts)), *files)


def _file(part: object) -> ImageBlock | DocumentBlock:
    if not (isinstance(part, ag.ImagePart | ag.DocumentPart) and isinstance(part.source, ag.DataSource)):
        raise RefusedError(
            "invalid", "a message may hold text, and images and documents whose source is of type `data`"
        )
    try:
        data = base64.b64decode("".join(part.source.value.split()), validate=True)
    except ValueError:
        raise RefusedError("invalid", f"the data of a part of type `{part.type}` is not base64") from None
    if isinstance(part, ag.ImagePart):
        return ImageBlock(part.source.mime_type, data)
    # The protocol has no field for a name.
    metadata = part.metadata if isinstance(part.metadata, dict) else {}
    name = metadata.get("filename") or metadata.get("name")
    if not isinstance(name, str):
        name = f"document{mimetypes.guess_extension(part.source.mime_type) or ''}"
    return DocumentBlock(name, data, part.source.mime_type)
