"""`perdure approve` and `perdure deny`, when they are given several requests."""

import asyncio
from collections.abc import Sequence

from perdure.cli.common import confirm, connect
from perdure.cli.display.output import is_interactive, note, print_json, say
from perdure.cli.display.wording import request_card
from perdure.cli.failures import CommandError
from perdure.client import Inputs
from perdure.client.desk.batches import Reviewed, answer_each, review


def answer_several(ids: Sequence[str], *, allow: bool, reason: str = "", yes: bool, json: bool) -> None:
    """Show each request, ask once, and answer each. One that is refused does not stop the rest."""
    verb, done = ("Approve", "approved") if allow else ("Deny", "denied")
    if not (yes or is_interactive()):
        raise CommandError(f"There is no terminal to confirm at. Add --yes to have these {len(ids)} {done}.")
    batch = asyncio.run(_review(ids, allow))
    ready = [it.request for it in batch if it.request and not it.obstacle]
    for it in batch:
        if it.obstacle:
            _left_out(it.id, it.obstacle, json)
    if ready and not yes:
        for request in ready:
            for line, style in request_card(request, Inputs((), (), has_more=False)):
                note(line, style)
        if not confirm(f"{verb} {f'these {len(ready)} requests' if len(ready) > 1 else 'this request'}?"):
            raise CommandError(f"Nothing was {done}.")
    answered = asyncio.run(_answer([request.id for request in ready], allow, reason, json))
    if answered < len(batch):
        raise CommandError(f"{len(batch) - answered} of {len(batch)} requests were not {done}.")


async def _review(ids: Sequence[str], allow: bool) -> list[Reviewed]:
    async with connect() as client:
        return await review(client, ids, allow=allow)


async def _answer(ids: Sequence[str], allow: bool, reason: str, json: bool) -> int:
    answered = 0
    async with connect() as client:
        async for it in answer_each(client, ids, allow=allow, reason=reason):
            if it.obstacle:
                _left_out(it.id, it.obstacle, json)
                continue
            answered += 1
            if json:
                print_json({"id": it.id, "seq": it.seq} | ({"needs": it.needs} if it.needs else {}))
            elif it.needs:
                say(f"Your approval of {it.id} is counted. It still needs {it.needs}.")
            else:
                say(f"{'Approved' if allow else 'Denied'} {it.id}.")
    return answered


def _left_out(id: str, obstacle: str, json: bool) -> None:
    print_json({"id": id, "error": obstacle}) if json else say(f"Left out {id}: {obstacle}.", "yellow")
