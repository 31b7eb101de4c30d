"""Putting pending requests to the person at the terminal, one at a time."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import NoReturn

from prompt_toolkit import PromptSession

from perdure.cli.display.keyboard import InterruptError, came_with_more, drop_keys_until_quiet
from perdure.cli.display.wording import later_lines, request_card, verdict
from perdure.client import Choices, Client, PendingRequest, RefusedError, SentInput, choices_for
from perdure.client.racing import first_of
from perdure.kernel import Always, Vote, still_needed

# For this long after someone else closed a request, the next line may still be an answer to that one.
_LATE_ANSWER_S = 30.0

_CHOICES = {
    "approval": "[y]es, [n]o REASON, [e]dit, [a]lways this call, always this [t]ool",
    "question": "Type your answer, or /decline",
    "unknown_outcome": "[r]esult TEXT, [f]ailed TEXT, [again] to run it again, [n]o to leave it unknown",
    "budget": "[y]es, [e]dit the caps, [n]o to cancel the run",
}


class Asker:
    """Follows the inbox and asks about what is in it. `tell` shows a line in a style.

    `transcribed` is a session whose own answers the caller shows already.
    """

    def __init__(
        self,
        client: Client,
        tell: Callable[[str, str], None],
        *,
        transcribed: str = "",
        may_skip: bool = False,
    ) -> None:
        self._client = client
        self._tell = tell
        self._transcribed = transcribed
        self._may_skip = may_skip
        self._shown_seq = 0
        self._waiting: dict[str, PendingRequest] = {}
        self._dismissed: dict[str, PendingRequest] = {}
        self._asked: PendingRequest | None = None
        self._closed_elsewhere_at: float | None = None
        self._changed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def follow(self, *, agent: str = "", session: str = "") -> NoReturn:
        """Keep up with the inbox. Nothing is asked unless this is running."""
        async for change in self._client.watch_approvals(agent=agent, session=session):
            self._waiting |= {request.id: request for request in change.opened}
            for request in change.updated:
                earlier = self._dismissed.get(request.id)
                if request.id in self._waiting or (earlier and _groups(earlier) != _groups(request)):
                    self._waiting[request.id] = request  # An escalation may have made it this person's.
            for closed in change.closed:
                self._dismissed.pop(closed.id, None)
                self._waiting.pop(closed.id, None)
                if self._asked and closed.id == self._asked.id and closed.session != self._transcribed:
                    self._tell(f"{closed.id} was {verdict(closed)}.", "yellow")
            self._notify()
        raise AssertionError("the inbox has no end")

    def shown(self, seq: int) -> None:
        """The transcript has reached `seq`. A request is not put before the events that led to it."""
        self._shown_seq = seq
        if self._waiting:
            self._notify()

    async def next_request(self) -> PendingRequest:
        while True:
            for request in self._waiting.values():
                if request.session != self._transcribed or request.event.seq <= self._shown_seq:
                    return request
            await self._changed.wait()

    async def ask(self, request: PendingRequest) -> None:
        """Return once the request is answered, here or elsewhere, or skipped."""
        closed_at, self._closed_elsewhere_at = self._closed_elsewhere_at, None
        replaces_another = closed_at is not None and time.monotonic() - closed_at < _LATE_ANSWER_S
        dialogue = _Dialogue(self._client, self._tell, request, may_skip=self._may_skip)

        async def put() -> None:
            if not await dialogue.run(replaces_another=replaces_another):
                self.dismiss(request)
            await self._until_closed(request)

        self._asked = request
        try:
            await first_of(put(), self._until_closed(request))
        finally:
            self._asked = None
        if dialogue.unfinished_line:
            await dialogue.swallow_line("That request is closed. Press Enter to drop this line")
        elif dialogue.is_waiting_for_keys:
            self._closed_elsewhere_at = time.monotonic()

    def dismiss(self, request: PendingRequest) -> None:
        if self._waiting.pop(request.id, None):
            self._dismissed[request.id] = request

    async def _until_closed(self, request: PendingRequest) -> None:
        while request.id in self._waiting:
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()


class _Dialogue:
    """One request, from its card to its answer. Only a line typed at its own prompt can answer it."""

    def __init__(
        self, client: Client, tell: Callable[[str, str], None], request: PendingRequest, *, may_skip: bool
    ) -> None:
        self.is_waiting_for_keys = True
        self._client = client
        self._tell = tell
        self._request = request
        self._may_skip = may_skip
        self._has_voted = False
        self._prompt: PromptSession[str] = PromptSession(
            erase_when_done=True, interrupt_exception=InterruptError
        )
        self._shown: set[tuple[str, int]] = set()  # The messages that the agent had not read.
        self._shown_before_prompt = 0

    @property
    def unfinished_line(self) -> str:
        return self._prompt.default_buffer.text if self.is_waiting_for_keys else ""

    async def run(self, *, replaces_another: bool) -> bool:
        """Return whether the request is now closed. If not, it was skipped, waits for others or is gone."""
        try:
            self._request = request = await self._client.whole_request(self._request)
            inputs = await self._client.inputs(request.session, request.event.seq)
            for line, style in request_card(request, inputs):
                self._tell(line, style)
            self._shown = set(map(_place, inputs.later))
            may = choices_for(request, await self._client.whoami())
            if may.why_not and (request.requirements or may.deny):
                self._tell(f"You cannot approve this: {may.why_not}.", "yellow")
                if request.requirements:
                    self.is_waiting_for_keys = False
                    return False
            return await first_of(self._ask(may, replaces_another=replaces_another), self._follow_inputs())
        except RefusedError as refusal:
            if refusal.code not in ("not_found", "answered"):
                raise
            self._tell(f"Refused: {refusal}", "red")
            return refusal.code == "answered"

    async def swallow_line(self, why: str) -> None:
        await self._read(why, self.unfinished_line)

    async def _ask(self, may: Choices, *, replaces_another: bool) -> bool:
        if await drop_keys_until_quiet():
            await self.swallow_line("You were typing when this came. Press Enter to answer it")
        elif replaces_another:
            await self.swallow_line("This is another request. Press Enter to answer it")
        choices = _offer(self._request.kind, may) + (", /skip" if self._may_skip else "")
        while True:
            typed = await self._read(choices)
            if self._may_skip and typed == "/skip":
                return False
            if typed and await self._accepts(self._act(typed)):
                return not self._has_voted

    async def _read(self, question: str, default: str = "") -> str | None:
        """A line, or `None` if it was only the first of several that came at once."""
        self.is_waiting_for_keys, self._shown_before_prompt = True, len(self._shown)
        typed = await self._prompt.prompt_async(f"{question} › ", default=default, handle_sigint=False)
        self._prompt.default_buffer.reset()
        if came_with_more():
            self._tell("Several lines came at once, so none of them counts.", "red")
            await drop_keys_until_quiet()
            return None
        self.is_waiting_for_keys = False
        return typed.strip()

    async def _accepts(self, answering: Awaitable[bool]) -> bool:
        """Show any refusal that leaves the request open."""
        try:
            return await answering
        except RefusedError as refusal:
            if refusal.code in ("not_found", "answered"):
                raise
            self._tell(f"Refused: {refusal}", "red")
            return False

    async def _act(self, typed: str) -> bool:
        """Send the answer that `typed` stands for. False if none was sent."""
        request = self._request
        word, _, rest = typed.partition(" ")
        match request.kind, word.lower(), rest.strip():
            case "question", "/decline", reason:
                await self._client.deny(request.id, reason)
            case "question", _, _:
                options = request.event.options if request.event.type == "input_request" else ()
                numbered = {str(number): option for number, option in enumerate(options, 1)}
                return await self._allow(text=typed if typed in options else numbered.get(typed, typed))
            case _, "n" | "no", reason:
                await self._client.deny(request.id, reason)
            case "unknown_outcome", "r" | "result" | "f" | "failed" as how, result if result:
                return await self._allow(text=result, failed=how.startswith("f"))
            case ("unknown_outcome", "again", "") | ("approval" | "budget", "y" | "yes", ""):
                return await self._allow()
            case "approval", "a" | "always" | "t" | "tool" as scope, "":
                return await self._allow(always="call" if scope.startswith("a") else "tool")
            case "approval" | "budget", "e" | "edit", "":
                return await self._edit()
            case _:
                self._tell("That is none of the choices.", "red")
                return False
        return True

    async def _edit(self) -> bool:
        """An edit stays at its prompt until it is accepted or discarded, so that "y" cannot pass it over."""
        text = json.dumps(self._request.input)
        while (edited := await self._read("Arguments (an empty line discards the edit)", text)) != "":
            text = edited or text
            if edited and await self._accepts(self._allow(input=edited)):
                return True
        self._tell(
            "The edit is discarded. To approve now runs the arguments as they were first shown.", "yellow"
        )
        return False

    async def _allow(
        self, *, text: str = "", failed: bool = False, input: str | None = None, always: Always = ""
    ) -> bool:
        await self._show_new_inputs()
        if len(self._shown) > self._shown_before_prompt:
            self._tell("Nothing was sent, because that message came meanwhile. Answer again.", "red")
            return False
        if text:
            await self._client.answer(self._request.id, text, failed=failed)
        else:
            seq = await self._client.approve(self._request.id, input=input, always=always)
            if self._request.requirements and isinstance(
                vote := await self._client.event(self._request.session, seq), Vote
            ):
                self._has_voted = True
                self._tell(
                    f"Your approval is counted. It still needs {still_needed(vote.requirements)}.", "yellow"
                )
        return True

    async def _follow_inputs(self) -> NoReturn:
        sessions, has_begun = {self._request.session, *self._request.ancestors}, False
        async with aclosing(self._client.watch_sessions()) as changes:
            async for change in changes:
                if not has_begun or any(session.id in sessions for session in change.changed):
                    await self._show_new_inputs()
                has_begun = True
        raise AssertionError("the list of sessions has no end")

    async def _show_new_inputs(self) -> None:
        inputs = await self._client.inputs(self._request.session, self._request.event.seq)
        new = [sent for sent in inputs.later if _place(sent) not in self._shown]
        self._shown |= set(map(_place, new))
        for line, style in later_lines(new):
            self._tell(line, style)


def _offer(kind: str, may: Choices) -> str:
    if kind == "approval" and may.deny and not may.always:
        return "[y]es, [n]o REASON, [e]dit" if may.approve else "[n]o REASON"
    return _CHOICES.get(kind, _CHOICES["budget"])


def _groups(request: PendingRequest) -> list[tuple[str, ...]]:
    return [requirement.groups for requirement in request.requirements]


def _place(sent: SentInput) -> tuple[str, int]:
    return sent.session, sent.seq
