"""A session's events as AG-UI's."""

import re

from ag_ui import core as ag

from perdure.kernel import Message, ThinkingBlock, Usage, events as e
from perdure.web.agui.inputs import command_id_of
from perdure.web.agui.transcript import Events, Transcript


def seq_of(message: ag.Message, session: str) -> int | None:
    """The event behind a message that came from this endpoint. The UI's own messages have none."""
    match = re.fullmatch(re.escape(session) + "#([0-9]{1,9})", message.id)
    return int(match[1]) if match else None


class Translation:
    """One AG-UI run's reading of the log. `usage` and `done` are as of the last event translated."""

    def __init__(self, given: ag.RunAgentInput) -> None:
        self.transcript = Transcript(given.messages)
        self.usage: list[Usage] = []
        self.done: e.Done | None = None
        self._session = given.thread_id
        self._own_inputs = {
            command_id_of(each) for each in given.messages if isinstance(each, ag.UserMessage)
        }
        self._call_seq = 0  # The attempt under way. Its deltas and its message share an id made from this.

    @property
    def model_is_writing(self) -> bool:
        return bool(self._call_seq)

    def translate(self, event: e.AgentEvent) -> Events:
        match event:
            case e.TextDelta():
                self._call_seq = event.call_seq
                yield from self.transcript.write(
                    self._id(event.call_seq), "assistant", event.text, event.offset
                )
            case e.ThinkingDelta():
                self._call_seq = event.call_seq
                id = self._id(event.call_seq, "-reasoning")
                yield from self.transcript.write(id, "reasoning", event.text, event.offset)
            case e.ModelCallStart():
                yield from self._drop_attempt()
                self._call_seq = event.seq
            case e.TurnEnd() | e.Forked():
                yield from self._drop_attempt()
            case e.MessageEvent(origin="model"):
                yield from self._reply(self._call_seq or event.seq, event.message)
                self._call_seq = 0
            case e.MessageEvent(origin="user" | "agent") | e.Steer() if (
                event.command_id not in self._own_inputs
            ):
                yield from self.transcript.write(self._id(event.seq), "user", event.message.text)
                yield from self.transcript.close()
            case e.ToolResult():
                yield from self.transcript.result(self._id(event.seq), event)
            case e.ApprovalResolved() | e.InputResolved():
                value = {"requestId": event.id, "decision": event.decision, "by": event.by}
                yield ag.CustomEvent(name="perdure.resolved", value=value)
            case e.ModelCallEnd() | e.Compaction() | e.SubagentCompleted():
                self.usage.append(event.usage)
            case e.Done():
                self.done = event

    def _reply(self, seq: int, message: Message) -> Events:
        id, reasoning_id = self._id(seq), self._id(seq, "-reasoning")
        thinking = "".join([block.text for block in message.content if isinstance(block, ThinkingBlock)])
        if thinking.startswith(self.transcript.text_of(reasoning_id)):
            yield from self.transcript.write(reasoning_id, "reasoning", thinking)
        if not message.text.startswith(self.transcript.text_of(id)):  # A codec or a middleware rewrote it.
            yield from self.transcript.retract(id)
        yield from self.transcript.write(id, "assistant", message.text)
        yield from self.transcript.close()
        for call in message.tool_calls:
            yield from self.transcript.call(id, call)

    def _drop_attempt(self) -> Events:
        """Take back the text of an attempt that ended with no message."""
        if seq := self._call_seq:
            self._call_seq = 0
            yield from self.transcript.retract(self._id(seq), self._id(seq, "-reasoning"))

    def _id(self, seq: int, suffix: str = "") -> str:
        return f"{self._session}#{seq}{suffix}"
