"""What the client commands share: their client, and parameters that mean the same everywhere."""

import re
import sys
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter, validators

from perdure.cli.display.output import note, one_line
from perdure.client import Client, RefusedError
from perdure.kernel import User
from perdure.kernel.internal import labels_by_key, parse_object

_UNITS_S = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 7 * 86_400}


def seconds_in(span: str) -> int | None:
    """The length of a span such as `2h`, or `None` if the text is not one."""
    match = re.fullmatch(r"([0-9]{1,9})([smhdw])", span)
    return int(match[1]) * _UNITS_S[match[2]] if match else None


def unix_time(text: str) -> float:
    """The time of a date, which is local unless it names a zone, or of an age such as `2h`. Empty is 0."""
    try:
        if (age_s := seconds_in(text)) is not None:
            return max(time.time() - age_s, 1)
        return max(datetime.fromisoformat(text).timestamp(), 1) if text else 0
    except (ValueError, OverflowError):
        raise ValueError(
            "Give a date such as 2026-01-31 or 2026-01-31T09:00, or an age such as 2h or 7d."
        ) from None


def _moment(_: object, text: str) -> None:
    unix_time(text)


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


def _labels(_: object, labels: list[str] | tuple[str, ...] | None) -> None:
    if not all("=" in label for label in labels or ()):
        raise ValueError("Give each label as KEY=VALUE.")
    if len(labels_by_key(labels or ())) < len(labels or ()):
        raise ValueError("Give each key once.")


Labels: TypeAlias = Annotated[tuple[str, ...], Parameter(validator=_labels, consume_multiple=False)]
Text: TypeAlias = Annotated[str, Parameter(allow_leading_hyphen=True, validator=_not_an_option)]
JsonObject: TypeAlias = Annotated[str | None, Parameter(validator=_json_object)]
Moment: TypeAlias = Annotated[str, Parameter(validator=_moment)]
NewId: TypeAlias = Annotated[str | None, Parameter(validator=_not_empty)]
Json: TypeAlias = Annotated[bool, Parameter(help="Print one JSON object a line.")]
SessionId: TypeAlias = Annotated[str, Parameter(help="The session's id.")]
Seq: TypeAlias = Annotated[int, Parameter(validator=validators.Number(gte=0, lt=2**32))]
POSITIVE = Parameter(validator=validators.Number(gt=0))


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class NewSession:
    """What a command may say of the session that it creates.

    Args:
        user: Act for this user, who then owns the session.
        issuer: That user's issuer, if the daemon has customers from several.
        context: A JSON object for tools and rules, which the model and the user are not shown.
        label: A KEY=VALUE by which to find and count the session. It can be repeated.
        title: Its title.
    """

    user: str | None = None
    issuer: str = ""
    context: JsonObject = None
    label: Labels = ()
    title: Text = ""

    @property
    def acts_for(self) -> User | None:
        return None if self.user is None and not self.issuer else User(self.user or "", self.issuer)

    @property
    def details(self) -> dict[str, Any]:
        context = parse_object(self.context or "{}")
        return {"context": context, "labels": labels_by_key(self.label), "title": self.title}


PLAIN_SESSION = NewSession()


def connect(tell: Callable[[str, str], None] = note, user: User | None = None) -> Client:
    """The client that the environment describes. It says when the daemon is lost, and when it is back."""

    def on_connection(online: bool) -> None:
        tell("Reconnected." if online else "Lost the daemon. Reconnecting…", "yellow")

    return Client(user=user, on_connection=on_connection)


@contextmanager
def unless_not_found() -> Iterator[None]:
    """Skip the rest of the block if what it asks for is not there, such as a session deleted just now."""
    try:
        yield
    except RefusedError as refusal:
        if refusal.code != "not_found":
            raise


def confirm(question: str) -> bool:
    """Ask at the terminal. What was typed before the question is no answer to it."""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    try:
        return input(f"{one_line(question)} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False
