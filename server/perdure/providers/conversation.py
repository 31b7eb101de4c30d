"""Trims a conversation to what any model API accepts."""

import base64
import functools
import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from perdure import kernel
from perdure.kernel.internal import IMAGE_TYPES, about, as_text, image_type_of, is_pdf
from perdure.providers.settings import Settings
from perdure.providers.vendors import Quirks

_NAME_CHARS_MAX = 64
_DIGEST_CHARS = 8
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_OUR_CALL_ID = re.compile(r"call\d{5,}")


@functools.lru_cache(maxsize=4096)
def wire_name(name: str) -> str:
    """`name` if every API accepts it as a tool's name, or else an alias that depends on it alone."""
    plain = _NOT_IN_A_NAME.sub("_", name)
    if plain == name and 0 < len(name) <= _NAME_CHARS_MAX:
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_CHARS]
    return f"{plain[: _NAME_CHARS_MAX - _DIGEST_CHARS - 1]}_{digest}"


def with_real_calls(
    response: kernel.ModelResponse, request: kernel.ModelRequest, provider_id: str
) -> tuple[kernel.ContentBlock, ...]:
    """A reply's blocks, with each call under its tool's real name and marked as this provider's."""
    real_names = {wire_name(tool.name): tool.name for tool in request.tools}
    # A call without arguments is whole, unless the reply was cut off before they began.
    no_arguments = "" if response.finish_reason in ("length", "refusal") else "{}"
    return tuple(
        replace(
            block,
            name=real_names.get(block.name, block.name),
            arguments=block.arguments or no_arguments,
            provider=provider_id,
        )
        if isinstance(block, kernel.ToolCall)
        else block
        for block in response.message.content
    )


def sendable(message: kernel.Message, provider_id: str, quirks: Quirks) -> kernel.Message | None:
    """The message without empty blocks, and without reasoning that this provider cannot take back.

    The only documents left in it are PDFs that the model takes.
    """
    content = _with_readable_documents(message, quirks) if message.role == "user" else message.content
    blocks = [kept for block in content if (kept := _sendable_block(block, provider_id))]
    # Reasoning that led to nothing is unfinished, and is refused.
    while blocks and isinstance(blocks[-1], kernel.ThinkingBlock | kernel.OpaqueBlock):
        blocks.pop()
    if blocks:
        return kernel.Message(message.role, tuple(blocks))
    return kernel.Message.user("(empty message)") if message.role == "user" else None


def tool_choice(request: kernel.ModelRequest, settings: Settings) -> tuple[str | None, str]:
    """The mode, and the name of the tool if one is forced.

    A call is forced only at the start of a run. Otherwise the model could never give its answer.
    """
    choice = settings.tool_choice
    if not (request.tools and settings.forces_a_call):
        return choice if request.tools else None, ""
    if not request.opens_run and any(message.role == "assistant" for message in request.messages):
        return None, ""
    if choice == "required":
        return choice, ""
    if choice is None or all(tool.name != choice for tool in request.tools):
        names = ", ".join(tool.name for tool in request.tools)
        raise kernel.ProviderError(f"tool_choice names {choice!r}, but the agent's tools are: {names}.")
    return "required", wire_name(choice)


def output_format(request: kernel.ModelRequest, quirks: Quirks) -> dict[str, Any] | None:
    """The schema that a reply is held to, in the form that both of OpenAI's APIs take."""
    schema = request.response_schema
    if schema is None or (quirks.constrains_objects_only and schema.get("type") != "object"):
        return None
    return {"name": "reply", "schema": dict(schema), "strict": False}


def base64_text(file: kernel.ImageBlock | kernel.DocumentBlock) -> str:
    return base64.b64encode(file.data).decode()


def data_url(file: kernel.ImageBlock | kernel.DocumentBlock) -> str:
    return f"data:{file.media_type};base64,{base64_text(file)}"


def openai_file(pdf: kernel.DocumentBlock) -> dict[str, str]:
    """A PDF, in the fields that both of OpenAI's APIs take."""
    name = pdf.name if pdf.name.endswith(".pdf") else f"{pdf.name}.pdf"
    return {"filename": name, "file_data": data_url(pdf)}


class OwnIds:
    """Gives calls back the ids that this provider made, since some hide a signature or a name in them.

    An id that the provider has used before stays ours, as does one from any other provider.
    """

    def __init__(self) -> None:
        self._of_call: dict[str, str] = {}
        self._used: set[str] = set()

    def copy(self) -> "OwnIds":
        other = OwnIds()
        other._of_call, other._used = self._of_call.copy(), self._used.copy()
        return other

    def given_to(self, message: kernel.Message, provider_id: str) -> kernel.Message:
        blocks = [self._with_own_id(block, provider_id) for block in message.content]
        return kernel.Message(message.role, tuple(blocks))

    def _with_own_id(self, block: kernel.ContentBlock, provider_id: str) -> kernel.ContentBlock:
        if isinstance(block, kernel.ToolCall) and block.provider == provider_id:
            if (own := block.provider_id) and own not in self._used and not _OUR_CALL_ID.fullmatch(own):
                self._of_call[block.id] = own
                self._used.add(own)
                return kernel.ToolCall(block.name, block.arguments, own)
        elif isinstance(block, kernel.ToolResultBlock) and block.call_id in self._of_call:
            return kernel.ToolResultBlock(
                self._of_call[block.call_id], block.content, block.is_error, block.images
            )
        return block


def _with_readable_documents(message: kernel.Message, quirks: Quirks) -> Iterator[kernel.ContentBlock]:
    for block in message.content:
        if not isinstance(block, kernel.DocumentBlock):
            yield block
        elif quirks.takes_pdfs and is_pdf(block):
            yield from (kernel.TextBlock(f"[{about(block)}]"), block)
        else:
            yield as_text(block)


def _sendable_block(block: kernel.ContentBlock, provider_id: str) -> kernel.ContentBlock | None:
    match block:
        case kernel.TextBlock():
            return None if _is_blank(block.text) else block
        case kernel.ToolCall() | kernel.DocumentBlock():
            return block
        case kernel.ToolResultBlock():
            return _sendable_result(block) if block.images or _is_blank(block.content) else block
        case kernel.ImageBlock():
            return (
                image
                if _can_be_shown(image := _with_real_type(block))
                else kernel.TextBlock(_left_out(image))
            )
        case kernel.ThinkingBlock():
            return block if block.provider == provider_id and block.signature else None
        case kernel.OpaqueBlock():
            return block if block.provider == provider_id else None


def _sendable_result(result: kernel.ToolResultBlock) -> kernel.ToolResultBlock:
    typed = list(map(_with_real_type, result.images))
    images = tuple(filter(_can_be_shown, typed))
    lines = [] if _is_blank(result.content) else [result.content]
    lines += [_left_out(image) for image in typed if not _can_be_shown(image)]
    content = "\n".join(lines) or ("(image)" if images else "(no output)")
    return kernel.ToolResultBlock(result.call_id, content, result.is_error, images)


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


def _with_real_type(image: kernel.ImageBlock) -> kernel.ImageBlock:
    """Tools mislabel images, and providers check the label against the bytes."""
    return replace(image, media_type=image_type_of(image.data) or image.media_type)


def _can_be_shown(image: kernel.ImageBlock) -> bool:
    return bool(image.data) and image.media_type in IMAGE_TYPES


def _left_out(image: kernel.ImageBlock) -> str:
    return f"(An image was left out: {len(image.data)} bytes of {image.media_type} cannot be shown.)"
