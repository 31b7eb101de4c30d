"""Putting pending requests to the person at the terminal, one at a time."""

import asyncio
import json
import sys
import termios
from collections.abc import Callable
from typing import NoReturn

from prompt_toolkit import PromptSession
from prompt_toolkit.input.typeahead import clear_typeahead

from perdure.cli.wording import request_card, verdict
from perdure.client import Client, PendingRequest, RefusedError
from perdure.client.racing import first_of

# Keys that were meant for whatever was on the screen before must not answer this request.
_SETTLE_S = 0.4

_CHOICES = {
    "approval": "[y]es, [n]o REASON, [e]dit, [a]lways this call, always this [t]ool",
    "question": "Type your answer, or /decline",
    "unknown_outcome": "[r]esult TEXT if it happened, [again] to run it again, [n]o to leave it unknown",
    "budget": "[y]es, [e]dit the caps, [n]o to cancel the run",
}


class InterruptError(Exception):
    """Ctrl-C at a prompt. A `KeyboardInterrupt` there would stop the whole event loop."""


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
        self._asked: PendingRequest | None = None
        self._changed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    async def follow(self, *, agent: str = "", session: str = "") -> NoReturn:
        """Keep up with the inbox. Nothing is asked unless this is running."""
        async for change in self._client.watch_approvals(agent=agent, session=session):
            self._waiting |= {request.id: request for request in change.opened}
            for closed in change.closed:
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
        self._asked = request
        try:
            await first_of(self._put(request), self._until_closed(request))
        finally:
            self._asked = None

    def dismiss(self, request: PendingRequest) -> None:
        self._waiting.pop(request.id, None)

    async def _until_closed(self, request: PendingRequest) -> None:
        while request.id in self._waiting:
            await self._changed.wait()

    async def _put(self, request: PendingRequest) -> None:
        request = await self._client.whole_request(request)
        for line, style in request_card(request):
            self._tell(line, style)
        prompt: PromptSession[str] = PromptSession(erase_when_done=True, interrupt_exception=InterruptError)
        await asyncio.sleep(_SETTLE_S)
        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        clear_typeahead(prompt.input)
        choices = _CHOICES.get(request.kind, _CHOICES["budget"]) + (", /skip" if self._may_skip else "")
        while True:
            typed = (await prompt.prompt_async(f"{choices} › ", handle_sigint=False)).strip()
            if self._may_skip and typed == "/skip":
                return self.dismiss(request)
            try:
                if await self._act(request, typed, prompt):
                    break
            except RefusedError as refusal:
                self._tell(f"Refused: {refusal}", "red")
                if refusal.code == "not_found":
                    return self.dismiss(request)
                if refusal.code == "answered":
                    break
        await self._until_closed(request)

    async def _act(self, request: PendingRequest, typed: str, prompt: PromptSession[str]) -> bool:
        """Send the answer that `typed` stands for. False if it stands for none."""
        client, id = self._client, request.id
        word, _, rest = typed.partition(" ")
        match request.kind, word.lower(), rest.strip():
            case _, "", _:
                return False
            case "question", "/decline", reason:
                await client.deny(id, reason)
            case "question", _, _:
                options = request.event.options if request.event.type == "input_request" else ()
                numbered = {str(number): option for number, option in enumerate(options, 1)}
                await client.answer(id, typed if typed in options else numbered.get(typed, typed))
            case _, "n" | "no", reason:
                await client.deny(id, reason)
            case "unknown_outcome", "r" | "result", result if result:
                await client.answer(id, result)
            case ("unknown_outcome", "again", "") | ("approval" | "budget", "y" | "yes", ""):
                await client.approve(id)
            case "approval", "a" | "always" | "t" | "tool" as scope, "":
                await client.approve(id, always="call" if scope.startswith("a") else "tool")
            case "approval" | "budget", "e" | "edit", "":
                shown = json.dumps(request.input)
                edited = await prompt.prompt_async("Arguments › ", default=shown, handle_sigint=False)
                if not edited.strip():  # With no arguments, the call would be allowed as it stands.
                    return False
                await client.approve(id, input=edited)
            case _:
                self._tell("That is none of the choices.", "red")
                return False
        return True

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
