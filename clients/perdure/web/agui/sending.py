"""A UI's last message, which may be new, sent again, edited, or posted for another answer.

The protocol has no word for these, so the log tells them apart. A UI that regenerates posts just what one
that lost its stream does. So unless `forwardedProps.replaces` asks, nothing is taken back but plain talk.
"""

import functools
from dataclasses import dataclass, replace
from typing import TypeAlias

from ag_ui import core as ag

from perdure.client import Client, RefusedError
from perdure.kernel import Message, TextBlock, events as e
from perdure.kernel.internal import with_app_context, without_app_context
from perdure.web.agui.browser_tools import BrowserTools
from perdure.web.agui.inputs import command_id_of, context_of, digest, replaced_id, seq_of, to_kernel

_Input: TypeAlias = e.MessageEvent | e.Steer

_HOW_TO_INSIST = "To go ahead, name the message in forwardedProps.replaces, which a customer may not do."


@dataclass(frozen=True)
class Sent:
    """The stream begins after `cursor`. `not_regenerated` says why the old answer stands, if it does."""

    cursor: int = 0
    not_regenerated: str = ""


class Sending:
    def __init__(self, client: Client, given: ag.RunAgentInput, agent: str, tools: BrowserTools) -> None:
        self._client, self._given, self._agent, self._tools = client, given, agent, tools
        self._session = given.thread_id
        self._log: list[e.StoredEvent] = []
        self._context = context_of(given)
        self._replaces = replaced_id(given)

    async def send(self) -> Sent:
        """Act on the last user message. For the rest of the history, the log is the truth."""
        said = [each for each in self._given.messages if isinstance(each, ag.UserMessage)]
        if not said:
            return Sent()
        message = said[-1]
        await self._read_log(said[-2] if len(said) > 1 else None)
        is_request = message is self._given.messages[-1] and not self._given.resume
        if not (known := self._input(message.id)):
            if seq := seq_of(message.id, self._session):
                return Sent(seq - 1)
            if is_request and self._replaces:
                if not (edited := self._input(self._replaces)):
                    raise RefusedError("invalid", "forwardedProps.replaces names no recent user message")
                return await self._replace(edited, message, to_kernel(message), insists=True)
            return await self._start(message, to_kernel(message), command_id_of(message))

        if self._given.resume or self._client_data(message) in {it.client_data for it in self._inputs()}:
            return Sent(known.seq - 1)
        whole = await self._client.event(self._session, known.seq) if known.full_bytes else known
        assert isinstance(whole, _Input)
        typed = without_app_context(whole.message.text)
        is_as_shown = seq_of(message.id, self._session) and message.content == typed
        if is_as_shown or known.command_id.startswith(command_id_of(message)):
            if not is_request:
                return Sent(known.seq - 1)
            return await self._regenerate(known, message, _with_text(whole.message, typed))
        if not is_request:
            problem = "the last user message is not as the thread has it"
            raise RefusedError("state", f"{problem}; drop what follows to edit it, or reload")
        return await self._replace(known, message, to_kernel(message), insists=self._replaces == message.id)

    async def _regenerate(self, known: _Input, message: ag.UserMessage, content: Message) -> Sent:
        later = [each for each in self._log if each.seq > known.seq]
        is_answered = any(
            (isinstance(it, e.MessageEvent) and it.origin == "model") or (isinstance(it, e.Done) and it.error)
            for it in later
        )
        # Posting again must not revive a run that was cancelled before it answered, or one taken back.
        insists = (seq_of(self._replaces, self._session) or 0) > known.seq
        if self._is_gone(known, message) or not (insists or (is_answered and not self._replaces)):
            return Sent(known.seq - 1)
        try:
            return await self._replace(known, message, content, insists=insists)
        except RefusedError as refusal:
            if insists or refusal.details.get("step") != "rewind":
                raise
            return Sent(known.seq - 1, "" if refusal.code == "busy" else str(refusal))

    async def _replace(
        self, old: _Input, message: ag.UserMessage, content: Message, *, insists: bool
    ) -> Sent:
        """Both commands' ids follow from `old`, so a retry finishes the work, and does it once."""
        if self._is_gone(old, message):
            raise RefusedError("state", "that message has been taken back; load the thread again")
        if self._agent and (has := (await self._client.session(self._session)).agent) != self._agent:
            raise RefusedError("state", f"session {self._session!r} has the agent {has!r}")
        try:
            await self._client.rewind(
                self._session,
                old.seq - 1,
                own_only=not insists,
                expected_head=self._log[-1].seq if insists else None,
                command_id=_rewind_id(old, message),
            )
        except RefusedError as refusal:
            advice = f" {_HOW_TO_INSIST}" if refusal.code == "state" and not insists else ""
            problem = f"The conversation is unchanged: {refusal}.{advice}"
            raise RefusedError(refusal.code, problem, step="rewind") from None
        return await self._start(message, content, f"{command_id_of(message)}.{old.seq}")

    async def _start(self, message: ag.UserMessage, content: Message, command_id: str) -> Sent:
        if content.text.strip() or len(content.content) > 1:  # Context does not make up for an empty message.
            content = _with_text(content, with_app_context(content.text, self._context))
        start = functools.partial(
            self._client.start,
            content,
            session=self._session,
            agent=self._agent,
            client_data=self._client_data(message),
            command_id=command_id,
        )
        try:
            receipt = await start(client_tools=self._tools.specs)
        except RefusedError as refusal:
            if not (refusal.code == "forbidden" and self._tools.specs):
                raise
            self._tools.ignore(refusal)  # Many UIs declare tools whether or not the agent has a use for them.
            receipt = await start(client_tools=[])
        return Sent(receipt.seq - 1)

    async def _read_log(self, previous: ag.UserMessage | None) -> None:
        """From before the UI's previous question, so that a long thread costs no more than a short one."""
        earlier = self._given.messages[: self._given.messages.index(previous)] if previous else []
        after_seq = max((seq_of(each.id, self._session) or 0 for each in earlier), default=0)
        try:
            self._log = await self._client.log(self._session, after_seq, whole=False)
        except RefusedError as refusal:
            if refusal.code not in ("not_found", "invalid"):  # The thread is new, or has been made anew.
                raise

    def _inputs(self) -> list[_Input]:
        return [
            each
            for each in self._log
            if isinstance(each, e.Steer) or (isinstance(each, e.MessageEvent) and each.origin == "user")
        ]

    def _input(self, id: str) -> _Input | None:
        """The latest version of the user message that the UI knows by this id."""
        seq, tag = seq_of(id, self._session), digest(id)
        found = (it for it in reversed(self._inputs()) if it.seq == seq or it.client_data.startswith(tag))
        return next(found, None)

    def _is_gone(self, old: _Input, message: ag.UserMessage) -> bool:
        """Whether it was taken back, other than by an earlier try at this very replacement."""
        ours = _rewind_id(old, message)
        return any(
            (isinstance(it, e.Rewound) and it.to_seq < old.seq < it.seq and it.command_id != ours)
            or (isinstance(it, e.Hidden) and it.target_seq == old.seq)
            for it in self._log
        )

    def _client_data(self, message: ag.UserMessage) -> str:
        return f"{digest(message.id)} {digest(self._given.run_id + command_id_of(message))}"


def _rewind_id(old: _Input, message: ag.UserMessage) -> str:
    """It leaves the content out, so that an edit which was refused can be mended."""
    return f"agui-rewind-{digest(message.id)}.{old.seq}"


def _with_text(message: Message, text: str) -> Message:
    files = [block for block in message.content if not isinstance(block, TextBlock)]
    return replace(message, content=(TextBlock(text), *files))
