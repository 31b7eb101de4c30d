"""What the client commands share: their client, and parameters that mean the same everywhere."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeAlias, TypeVar

from cyclopts import Parameter, validators

from perdure.cli.output import note
from perdure.client import Client

_T = TypeVar("_T")


def _not_an_option(_: object, text: str) -> None:
    if re.fullmatch(r"--[a-z][\w-]*(=\S*)?", text):
        raise ValueError("There is no such option.")


Text: TypeAlias = Annotated[str, Parameter(allow_leading_hyphen=True, validator=_not_an_option)]
Json: TypeAlias = Annotated[bool, Parameter(help="Print one JSON object a line.")]
SessionId: TypeAlias = Annotated[str, Parameter(help="The session's id.")]
Seq: TypeAlias = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**32))]


def connect(tell: Callable[[str, str], None] = note) -> Client:
    """The client that the environment describes. It says when the daemon is lost, and when it is back."""

    def on_connection(online: bool) -> None:
        tell("Reconnected." if online else "Lost the daemon. Reconnecting…", "yellow")

    return Client(on_connection=on_connection)


async def first_of(*work: Coroutine[Any, Any, _T]) -> _T:
    """Run all until one ends, stop the rest, and return or raise what that one did."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
