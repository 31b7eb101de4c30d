"""A UI's own tools: declaring them, handing each call to one page, and taking its result back.

A call is handed out in a message of its own, whose id holds the claim, so any replica can take the result.
A page sends no heartbeats. Another page that finds the call taken cannot tell a reload from a second tab, so
it waits a while for the result and then gives the call up as lost.
"""

import asyncio
import contextlib
import json
import math
import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from ag_ui import core as ag
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from perdure.client import Client, ClientCall, ClientError, RefusedError, UnreachableError
from perdure.client.errors import is_over_rate
from perdure.kernel import ImageBlock, RemoteToolSpec
from perdure.web.agui.inputs import invalid, to_kernel

_Status = Literal["completed", "failed", "released", "lost"]

_HANDED_OUT = re.compile(r".*#call~(?P<id>[^~]+)~(?P<claim>[^~]+)")
_RELEASE_TIMEOUT_S = 3.0
_UNCLAIMED_S = 2.0  # Time enough for another page to take a call that this one cannot.
_LATE_MESSAGES_MAX = 200


class _Options(BaseModel):
    """A tool's `metadata.perdure`."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)

    timeout_s: float | None = None
    retry_safe: bool = False
    grace_s: float = Field(10.0, ge=0)


def message_id(session: str, call: ClientCall) -> str:
    return f"{session}#call~{call.id}~{call.claim}"


class BrowserTools:
    """`ignored` says why the UI's tools are not used, if they are not."""

    def __init__(self, client: Client, given: ag.RunAgentInput) -> None:
        self._client, self._given, self._session = client, given, given.thread_id
        tools = given.tools or ()
        self._options = {tool.name: _options_of(tool) for tool in tools}
        self.specs = [_spec_of(tool, self._options[tool.name]) for tool in tools]
        self.ignored = ""
        self.may_be_offered = True
        self._lost_at: dict[ClientCall, float] = {}
        self._declare_at = math.inf
        self._has_declared = False
        self._claim = secrets.token_hex(8)
        self._may_hold_unsent = False

    def ignore(self, refusal: RefusedError) -> None:
        self.specs, self.ignored = [], str(refusal)

    async def settle(self) -> None:
        """Bring the session's tools up to date, and return the results that the UI has posted."""
        posted = self._handed_out()
        if not (self.specs or posted):
            return
        try:
            calls = await self._client.client_calls(self._session)
        except RefusedError as refusal:
            if refusal.code == "forbidden":  # As for a viewer.
                self.ignore(refusal)
            elif refusal.code != "not_found":
                raise
            return
        if self.specs and (calls or self._given.resume):  # Before a result lets the next turn begin.
            await self._declare()
        held, messages = {(call.id, call.claim) for call in calls}, self._given.messages
        written = (it for it in messages if not it.id.startswith(f"{self._session}#"))  # The rest are ours.
        results = {it.tool_call_id: it for it in written if isinstance(it, ag.ToolMessage)}
        last = {it.role: index for index, it in enumerate(messages) if index not in posted}
        recent = max(last.get("assistant", -1), len(messages) - _LATE_MESSAGES_MAX)
        for index, call in posted.items():
            is_open = (call.id, call.claim) in held
            held.discard((call.id, call.claim))
            if result := results.get(call.call_id):
                if is_open or index > recent:  # A late result is logged for people.
                    await self._return(call, result)
            elif is_open and index < last.get("user", -1):  # The page that has it has moved on.
                await self._end(call, "", "lost")

    async def take(self) -> list[ClientCall]:
        """Claim the calls that wait for this UI. Say `sent` once they are on their way to it."""
        try:
            for call in [call for call, at in self._lost_at.items() if at <= time.monotonic()]:
                await self._end(call, "", "lost")
                del self._lost_at[call]
            return await self._take() if self.specs and self.may_be_offered else []
        except (RefusedError, UnreachableError) as error:
            await self.release_unsent()
            if isinstance(error, RefusedError) and not is_over_rate(error):
                raise
            return []  # The stream outlasts these, so this is tried again at its next pause.

    async def _take(self) -> list[ClientCall]:
        calls, now = await self._client.client_calls(self._session), time.monotonic()
        for call in calls:
            if call.claim == self._claim:  # The reply to an earlier try was lost.
                await self._end(call, "", "released")
        self._lost_at = {
            call: self._lost_at.get(call, now + self._options[call.tool].grace_s)
            for call in calls
            if call.tool in self._options and call.claim not in ("", self._claim)
            if not call.executor  # The daemon itself watches one that sends heartbeats.
        }
        taken = []
        if has_unclaimed := not all(call.claim for call in calls):
            self._may_hold_unsent = True
            taken = await self._client.take_client_calls(self._session, self.specs, claim=self._claim)
        self._may_hold_unsent = bool(taken)
        # What is left is for other tools, such as those that this page had before it was reloaded.
        self.may_be_offered = has_unclaimed and not (taken or self._has_declared)
        self._declare_at = min(self._declare_at, now + _UNCLAIMED_S) if self.may_be_offered else math.inf
        if self._declare_at <= now:
            await self._declare()
        return taken

    async def _declare(self) -> None:
        """Tools that are refused must not hold up a result, nor leave calls for a page that ignores them."""
        try:
            await self._client.declare_client_tools(self._session, self.specs)
        except RefusedError as refusal:
            if refusal.code not in ("forbidden", "invalid", "limit") or is_over_rate(refusal):
                raise
            await self._client.declare_client_tools(self._session, [])
            self.ignore(refusal)
        self._has_declared = True

    def sent(self) -> None:
        self._may_hold_unsent = False

    async def release_unsent(self) -> None:
        """For a stream that ends between a claim and its delivery. If this fails, they count as lost."""
        if not self._may_hold_unsent:
            return
        with contextlib.suppress(RefusedError, ClientError, TimeoutError):
            async with asyncio.timeout(_RELEASE_TIMEOUT_S):
                for call in await self._client.client_calls(self._session):
                    if call.claim == self._claim:
                        await self._client.return_call(call, "", "released")

    def _handed_out(self) -> dict[int, ClientCall]:
        """The calls that this UI was given, by their place among its messages."""
        blank = ClientCall(self._session, "", "", "", "", "", "", 0.0, "", False)
        return {
            index: replace(blank, id=match["id"], claim=match["claim"], call_id=message.tool_calls[0].id)
            for index, message in enumerate(self._given.messages)
            if isinstance(message, ag.AssistantMessage) and message.tool_calls
            if (match := _HANDED_OUT.fullmatch(message.id))
        }

    async def _return(self, call: ClientCall, result: ag.ToolMessage) -> None:
        status: _Status = "completed" if result.error is None else "failed"
        try:
            content = to_kernel(result)
            images = [block for block in content.content if isinstance(block, ImageBlock)]
            if content.documents:
                raise RefusedError("invalid", "a result may hold only text and images")
            error = "" if (result.error or "") in content.text else result.error
            await self._end(call, "\n".join(filter(None, [content.text, error])), status, images)
        except RefusedError as refusal:
            # The UI posts it again with every run, so to refuse the request would close the thread for good.
            if refusal.code not in ("limit", "invalid") or is_over_rate(refusal):
                raise
            text = f"The call has run, so do not repeat it. Its result was refused: {refusal}"
            await self._end(call, text, status)

    async def _end(
        self, call: ClientCall, text: str, status: _Status, images: Sequence[ImageBlock] = ()
    ) -> None:
        try:
            await self._client.return_call(call, text, status, images=images)
        except RefusedError as refusal:
            if refusal.code not in ("not_found", "state"):  # It has ended, and the stream says how.
                raise


def _options_of(tool: ag.Tool) -> _Options:
    try:
        return _Options.model_validate((tool.metadata or {}).get("perdure", {}))
    except ValidationError as error:
        raise invalid(f"metadata.perdure of the tool {tool.name!r:.100} is wrong", error) from None


def _spec_of(tool: ag.Tool, options: _Options) -> RemoteToolSpec:
    parameters = json.dumps(tool.parameters or {"type": "object", "properties": {}}, ensure_ascii=False)
    return RemoteToolSpec(tool.name, tool.description, parameters, options.timeout_s, options.retry_safe)
