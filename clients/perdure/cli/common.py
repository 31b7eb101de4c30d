"""What the client commands share: their client, and parameters that mean the same everywhere."""

import re
import sys
import termios
from collections.abc import Callable
from typing import Annotated, TypeAlias

from cyclopts import Parameter, validators

from perdure.cli.display.output import note, one_line
from perdure.client import Client
from perdure.kernel.internal import parse_object


def _not_an_option(_: object, text: str) -> None:
    if re.fullmatch(r"--[a-z][\w-]*(=\S*)?|-[a-zA-Z]", text):
        raise ValueError("That is an option's name, not text.")


def _not_empty(_: object, text: str | None) -> None:
    if text == "":  # Most likely a shell variable that is not set.
        raise ValueError("Give an id, or leave it out to have one made up.")


def _json_object(_: object, text: str | None) -> None:
    try:
        if text is not None:
            parse_object(text)
    except ValueError as error:
        raise ValueError(f"""Give a JSON object in quotes, such as '{{"order": 7}}' ({error}).""") from None


Text: TypeAlias = Annotated[str, Parameter(allow_leading_hyphen=True, validator=_not_an_option)]
JsonObject: TypeAlias = Annotated[str | None, Parameter(validator=_json_object)]
NewId: TypeAlias = Annotated[str | None, Parameter(validator=_not_empty)]
Json: TypeAlias = Annotated[bool, Parameter(help="Print one JSON object a line.")]
SessionId: TypeAlias = Annotated[str, Parameter(help="The session's id.")]
Seq: TypeAlias = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**32))]
POSITIVE = Parameter(validator=validators.Number(gt=0))


def connect(tell: Callable[[str, str], None] = note) -> Client:
    """The client that the environment describes. It says when the daemon is lost, and when it is back."""

    def on_connection(online: bool) -> None:
        tell("Reconnected." if online else "Lost the daemon. Reconnecting…", "yellow")

    return Client(on_connection=on_connection)


def confirm(question: str) -> bool:
    """Ask at the terminal. What was typed before the question is no answer to it."""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    try:
        return input(f"{one_line(question)} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
