"""The messages that a UI holds, and the events that bring them up to date.

A UI posts all its messages, so only what it lacks is sent. That makes it harmless to stream a part of
the log twice, as a retry does.
"""

import base64
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from ag_ui import core as ag

from perdure.kernel import ToolCall, ToolResult

Events: TypeAlias = Iterator[ag.BaseEvent]
Role: TypeAlias = Literal["user", "assistant", "reasoning"]

_Written: TypeAlias = ag.UserMessage | ag.AssistantMessage | ag.ReasoningMessage


class Transcript:
    def __init__(self, messages: Sequence[ag.Message]) -> None:
        self._messages = {message.id: message for message in messages}
        self._calls = {
            call.id: call
            for message in messages
            if isinstance(message, ag.AssistantMessage)
            for call in message.tool_calls or ()
        }
        self._open: _Written | None = None

    def has_call(self, call_id: str) -> bool:
        return call_id in self._calls

    def text_of(self, id: str) -> str:
        content = self._messages[id].content if id in self._messages else None
        return content if isinstance(content, str) else ""

    def write(self, id: str, role: Role, text: str, offset: int = 0) -> Events:
        """Put `text` at `offset` of a message, which stays open for more."""
        held = self.text_of(id)
        if offset > len(held) or not (new := text[len(held) - offset :]):
            return
        message = self._message(id, role)
        if message is not self._open:
            yield from self.close()
            self._open = message
            if role == "reasoning":
                yield ag.ReasoningStartEvent(message_id=id)
                yield ag.ReasoningMessageStartEvent(message_id=id, role=role)
            else:
                yield ag.TextMessageStartEvent(message_id=id, role=role)
        message.content = held + new
        kind = ag.ReasoningMessageContentEvent if role == "reasoning" else ag.TextMessageContentEvent
        yield kind(message_id=id, delta=new)

    def close(self) -> Events:
        message, self._open = self._open, None
        if isinstance(message, ag.ReasoningMessage):
            yield ag.ReasoningMessageEndEvent(message_id=message.id)
            yield ag.ReasoningEndEvent(message_id=message.id)
        elif message:
            yield ag.TextMessageEndEvent(message_id=message.id)

    def retract(self, *ids: str) -> Events:
        """Only a snapshot can take back what was sent."""
        yield from self.close()
        if [self._messages.pop(id) for id in ids if id in self._messages]:
            yield ag.MessagesSnapshotEvent(
                messages=[each.model_copy(deep=True) for each in self._messages.values()]
            )

    def call(self, id: str, call: ToolCall) -> Events:
        if (held := self._calls.get(call.id)) and held.function.arguments:
            return
        function = ag.FunctionCall(name=call.name, arguments=call.arguments)
        if held:
            held.function = function
        elif isinstance(message := self._message(id, "assistant"), ag.AssistantMessage):
            self._calls[call.id] = ag.ToolCall(id=call.id, function=function)
            message.tool_calls = [*(message.tool_calls or ()), self._calls[call.id]]
        yield ag.ToolCallStartEvent(tool_call_id=call.id, tool_call_name=call.name, parent_message_id=id)
        yield ag.ToolCallArgsEvent(tool_call_id=call.id, delta=call.arguments)
        yield ag.ToolCallEndEvent(tool_call_id=call.id)

    def result(self, id: str, result: ToolResult) -> Events:
        if id in self._messages:
            return
        images = [
            ag.ImagePart(
                source=ag.DataSource(value=base64.b64encode(image.data).decode(), mime_type=image.media_type)
            )
            for image in result.images
        ]
        message = self._messages[id] = ag.ToolMessage(
            id=id,
            tool_call_id=result.call_id,
            content=[ag.TextPart(text=result.content), *images] if images else result.content,
            metadata={"status": result.status},
        )
        yield ag.ToolCallResultEvent(
            message_id=id, tool_call_id=result.call_id, content=message.content, metadata=message.metadata
        )

    def _message(self, id: str, role: Role) -> _Written:
        message = self._messages.get(id)
        if not isinstance(message, _Written) or message.role != role:
            message = self._messages[id] = _CLASSES[role](id=id, content="")
        return message


_CLASSES: dict[Role, type[_Written]] = {
    "user": ag.UserMessage,
    "assistant": ag.AssistantMessage,
    "reasoning": ag.ReasoningMessage,
}
