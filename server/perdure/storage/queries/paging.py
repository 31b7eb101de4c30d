"""What the listings share: their conditions, and pages that carry on from the last row of the one before."""

from datetime import UTC, datetime, timedelta
from typing import Any, Generic, NamedTuple, TypeVar

from perdure.kernel import RefusedError
from perdure.storage.commits.projection import as_column

_T = TypeVar("_T")

PAGE_SIZE_MAX = 1000
BAD_TOKEN = "the page token is not one that this listing gave out; start again without it"
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)

IN_FAMILY = """session_key = any(array(
    select key from perdure.sessions where (tenant, id) = ({0}, {1}) union all
    select key from perdure.sessions where parent <> '' and ancestors @> array[{1}]))"""
"""A condition on a tenant and a session's id: that session, and the subagents below it."""


class Page(NamedTuple, Generic[_T]):
    """`next_page_token` is empty on the last page."""

    items: list[_T]
    next_page_token: str


class Conditions:
    """A WHERE clause of only the filters in use, so each mix gets its own plan. Values are parameters."""

    def __init__(self) -> None:
        self.arguments: list[object] = []
        self._clauses: list[str] = []

    def parameter(self, value: object) -> str:
        self.arguments.append(as_column(value) if isinstance(value, str) else value)
        return f"${len(self.arguments)}"

    def bind(self, clause: str, *values: object) -> str:
        """The clause with parameters for its values, for use elsewhere in the same statement."""
        return clause.format(*map(self.parameter, values))

    def add(self, clause: str, *values: object) -> None:
        self._clauses.append(self.bind(clause, *values))

    def __str__(self) -> str:
        return " and ".join(self._clauses)


def checked_size(wanted: int) -> int:
    return min(wanted, PAGE_SIZE_MAX) if wanted > 0 else 50


def write_token(time: datetime, *numbers: int) -> str:
    return ".".join(f"{number:x}" for number in ((time - _EPOCH) // _MICROSECOND, *numbers))


def read_token(token: str, numbers: int) -> list[Any]:
    try:
        microseconds, *rest = [int(part, 16) for part in token.split(".")]
        if len(rest) == numbers and all(0 <= number < 2**63 for number in rest):
            return [_EPOCH + microseconds * _MICROSECOND, *rest]
    except (ValueError, OverflowError):
        pass
    raise RefusedError("invalid", BAD_TOKEN)
