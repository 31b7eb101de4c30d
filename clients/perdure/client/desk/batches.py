"""Approving or denying several requests together: first a review of each, then an answer to each."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass

from perdure.client.choices import choices_for
from perdure.client.client import Client
from perdure.client.records import PendingRequest, Token
from perdure.kernel import RefusedError, Vote, still_needed

BATCH_MAX = 100

_READS_AT_ONCE = 8
_ALONE = {
    "question": "a question needs an answer of its own",
    "unknown_outcome": "approving it would run a call again that may have had its effect, so answer it alone",
    "budget": "a budget is raised only by itself",
}


@dataclass(frozen=True, slots=True)
class Reviewed:
    """A request, whole. If there is an `obstacle`, it must be left out of the batch."""

    id: str
    request: PendingRequest | None
    obstacle: str = ""


@dataclass(frozen=True, slots=True)
class Answered:
    """The answer is event `seq`, unless there was an `obstacle`. `needs` is who has yet to approve."""

    id: str
    seq: int = 0
    obstacle: str = ""
    needs: str = ""


async def review(client: Client, ids: Iterable[str], *, allow: bool) -> list[Reviewed]:
    """Read each request, and say why any cannot be answered along with others."""
    ids, token, room = _distinct(ids), await client.whoami(), asyncio.Semaphore(_READS_AT_ONCE)

    async def read(id: str) -> Reviewed:
        try:
            async with room:
                if request := await _pending(client, id):
                    obstacle = _not_theirs(token, request, allow) or await _needs_a_look(
                        client, request, allow
                    )
                    return Reviewed(id, await client.whole_request(request), obstacle)
        except RefusedError as refusal:
            if refusal.code != "not_found":  # Otherwise its session was deleted just now.
                raise
        return Reviewed(id, None, "it is no longer waiting, or there is no such request")

    return list(await asyncio.gather(*map(read, ids)))


async def answer_each(
    client: Client, ids: Iterable[str], *, allow: bool, reason: str = "", batch_id: str = ""
) -> AsyncIterator[Answered]:
    """Answer in turn. A refusal does not stop the rest. With the same `batch_id`, a retry applies once."""
    if not isinstance(allow, bool):  # Or the text "false" would approve them all.
        raise RefusedError("invalid", f"allow must be True or False, not {allow!r}")
    for id in _distinct(ids):
        command_id = hashlib.sha256(f"{batch_id}\0{allow}\0{id}".encode()).hexdigest() if batch_id else None
        try:
            if not allow:
                yield Answered(id, await client.deny(id, reason, command_id=command_id))
            # Someone may have written "stop" since the review.
            elif (request := await _pending(client, id)) and (
                why := await _needs_a_look(client, request, allow)
            ):
                yield Answered(id, obstacle=why)
            else:
                yield await _approve(client, id, command_id)
        except RefusedError as refusal:
            yield Answered(id, obstacle=str(refusal))


def _distinct(ids: Iterable[str]) -> list[str]:
    if len(ids := list(dict.fromkeys([ids] if isinstance(ids, str) else ids))) > BATCH_MAX:
        raise RefusedError("limit", f"{BATCH_MAX} requests can be answered at once, and these are {len(ids)}")
    return ids


async def _pending(client: Client, id: str) -> PendingRequest | None:
    session = id.rpartition(".")[0]
    return (
        next((it for it in await client.approvals(session=session) if it.id == id), None) if session else None
    )


def _not_theirs(token: Token, request: PendingRequest, allow: bool) -> str:
    choices = choices_for(request, token)
    return "" if (choices.approve if allow else choices.deny) else choices.why_not


async def _approve(client: Client, id: str, command_id: str | None) -> Answered:
    seq = await client.approve(id, command_id=command_id)
    logged = await client.event(id.rpartition(".")[0], seq)
    return Answered(id, seq, needs=still_needed(logged.requirements) if isinstance(logged, Vote) else "")


async def _needs_a_look(client: Client, request: PendingRequest, allow: bool) -> str:
    if allow and request.kind != "approval":
        return _ALONE.get(request.kind, "it must be answered by itself")
    if allow and (later := (await client.inputs(request.session, request.event.seq)).later):
        return f"{later[-1].by or 'someone'} wrote a message that the agent had not read, so look at it alone"
    return ""
