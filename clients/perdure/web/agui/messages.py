"""The messages that a UI holds, and the events that bring them up to date.

A UI posts all its messages, so only what it lacks is sent. That makes it harmless to stream a part of
the log twice, as a retry does.
"""

import base64
from collections.abc import Iterator, Sequence
from typing import Literal, TypeAlias

from ag_ui import core as ag

from perdure.client import ClientCall
from perdure.client.transcript import Call, Result

Events: TypeAlias = Iterator[ag.BaseEvent]
Role: TypeAlias = Literal["user", "assistant", "reasoning"]

_Written: TypeAlias = ag.UserMessage | ag.AssistantMessage | ag.ReasoningMessage


class Messages:
    def __init__(self, messages: Sequence[ag.Message]) -> None:
        self._messages = {message.id: message for message in messages}
        self._calls = {
            call.id: call
            for message in messages
            if isinstance(message, ag.AssistantMessage)
            for call in message.tool_calls or ()
        }
        self._results = {it.tool_call_id: it for it in messages if isinstance(it, ag.ToolMessage)}
        self._open: _Written | None = None
        self._owes_snapshot = False
        self._last_given = messages[-1].id if messages else ""

    def has_call(self, call_id: str) -> bool:
        return call_id in self._calls

    def text_of(self, id: str) -> str:
        content = self._messages[id].content if id in self._messages else None
        return content if isinstance(content, str) else ""

    def write(self, id: str, role: Role, text: str, name: str | None = None) -> Events:
        """Send what the UI lacks of `text`. The message stays open for more."""
        held = self.text_of(id)
        if not (new := text[len(held) :]):
            return
        message = self._message(id, role, name)
        if message is not self._open:
            yield from self.close()
            self._open = message
            if role == "reasoning":
                yield ag.ReasoningStartEvent(message_id=id)
                yield ag.ReasoningMessageStartEvent(message_id=id, role=role)
            else:
                yield ag.TextMessageStartEvent(message_id=id, role=role, name=name)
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
        if gone := [self._messages.pop(id) for id in ids if id in self._messages]:
            for call in (call for it in gone for call in getattr(it, "tool_calls", None) or ()):
                self._calls.pop(call.id, None)
            for result in (it for it in gone if isinstance(it, ag.ToolMessage)):
                self._results.pop(result.tool_call_id, None)
            yield from self._snapshot()

    def move_to_end(self, id: str) -> Events:
        """While nothing is new, this is a part of the log that the UI already has in order."""
        if (
            id in self._messages
            and id != (last := next(reversed(self._messages)))
            and last != self._last_given
        ):
            self._messages[id] = self._messages.pop(id)
            yield from self._snapshot()

    def edit(self, call_id: str, arguments: str) -> Events:
        if (held := self._calls.get(call_id)) and held.function.arguments != arguments:
            held.function.arguments = arguments
            yield from self._snapshot()

    def call(self, id: str, call: Call) -> Events:
        if not ((held := self._calls.get(call.id)) and held.function.arguments):
            yield from self._stream_call(id, call.id, call.name, call.arguments)

    def hand_out(self, id: str, call: ClientCall) -> Events:
        """CopilotKit runs only the calls of new messages, so it leaves any message that had it."""
        gone = [self._results[call.call_id].id] if call.call_id in self._results else []
        if held := self._calls.pop(call.call_id, None):
            for message in self._messages.values():
                if isinstance(message, ag.AssistantMessage) and held in (message.tool_calls or ()):
                    message.tool_calls = [it for it in message.tool_calls or () if it is not held] or None
                    gone += [] if message.content or message.tool_calls else [message.id]
            self._owes_snapshot = True
        yield from self.retract(*gone)
        yield from self.catch_up()
        yield from self._stream_call(id, call.call_id, call.tool, call.arguments)

    def ended_call(self, reply_id: str, id: str, result: Result) -> Events:
        """A call and its result by the next snapshot, since a UI may run whatever call is streamed to it."""
        if reply_id not in self._messages:  # A snapshot would add it last.
            yield from self.close()
            yield ag.TextMessageStartEvent(message_id=reply_id, role="assistant")
            yield ag.TextMessageEndEvent(message_id=reply_id)
        self._add_call(reply_id, result.call.id, result.call.name, result.call.arguments)
        self._add_result(id, result)
        self._owes_snapshot = True

    def result(self, id: str, result: Result) -> Events:
        """A result that the UI wrote itself keeps its id, and becomes what the model was told."""
        held = self._results.get(result.call.id)
        if id in self._messages or (held and held.content == _content_of(result)):
            return
        message = self._add_result(held.id if held else id, result)
        if held:
            self._owes_snapshot = True
            return
        yield ag.ToolCallResultEvent(
            message_id=id, tool_call_id=result.call.id, content=message.content, metadata=message.metadata
        )

    def catch_up(self) -> Events:
        """One snapshot for many changes, or loading a thread would cost the square of its length."""
        if self._owes_snapshot:
            yield from self._snapshot()

    def _stream_call(self, id: str, call_id: str, name: str, arguments: str) -> Events:
        self._add_call(id, call_id, name, arguments)
        yield ag.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=name, parent_message_id=id)
        yield ag.ToolCallArgsEvent(tool_call_id=call_id, delta=arguments)
        yield ag.ToolCallEndEvent(tool_call_id=call_id)

    def _add_call(self, id: str, call_id: str, name: str, arguments: str) -> None:
        function = ag.FunctionCall(name=name, arguments=arguments)
        if held := self._calls.get(call_id):
            held.function = function
        elif isinstance(message := self._message(id, "assistant"), ag.AssistantMessage):
            self._calls[call_id] = ag.ToolCall(id=call_id, function=function)
            message.tool_calls = [*(message.tool_calls or ()), self._calls[call_id]]

    def _add_result(self, id: str, result: Result) -> ag.ToolMessage:
        message = self._messages[id] = self._results[result.call.id] = ag.ToolMessage(
            id=id,
            tool_call_id=result.call.id,
            content=_content_of(result),
            metadata={"status": result.status},
        )
        return message

    def _snapshot(self) -> Events:
        self._owes_snapshot = False
        yield from self.close()
        yield ag.MessagesSnapshotEvent(messages=[it.model_copy(deep=True) for it in self._messages.values()])

    def _message(self, id: str, role: Role, name: str | None = None) -> _Written:
        message = self._messages.get(id)
        if not isinstance(message, _Written) or message.role != role:
            message = self._messages[id] = _CLASSES[role](id=id, content="")
            if name and isinstance(message, ag.AssistantMessage):
                message.name = name
        return message


def _content_of(result: Result) -> str | list[ag.ContentPart]:
    images = [
        ag.ImagePart(
            source=ag.DataSource(value=base64.b64encode(image.data).decode(), mime_type=image.media_type)
        )
        for image in result.images
    ]
    return [ag.TextPart(text=result.content), *images] if images else result.content


_CLASSES: dict[Role, type[_Written]] = {
    "user": ag.UserMessage,
    "assistant": ag.AssistantMessage,
    "reasoning": ag.ReasoningMessage,
}
