"""The client's calls for usage and feedback."""

from dataclasses import dataclass
from datetime import date

from perdure.client.connection import Connection, build, command_id_or_new
from perdure.client.records import Page
from perdure.v1 import usage_pb2 as pb
from perdure.wire import from_proto

_RATINGS_PER_PAGE = 200


@dataclass(frozen=True, slots=True)
class UsageRow:
    """The sums of the model calls of one day, user, agent, model or label. `key` is empty if they have none.

    `cost_usd` leaves out the `unpriced_calls`, and is `None` if no call's cost is known. Of the
    `unmetered_calls`, not even the tokens are known.
    """

    key: str = ""
    issuer: str = ""
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cost_usd: float | None = None
    unpriced_calls: int = 0
    unmetered_calls: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def tokens_text(self) -> str:
        """The tokens in words that say what is not known."""
        if self.calls and self.unmetered_calls == self.calls:
            return "unknown"
        return f"{'at least ' * bool(self.unmetered_calls)}{self.total_tokens:,}"

    @property
    def cost_text(self) -> str:
        """The cost in words that say what is not known."""
        if (usd := self.cost_usd) is None:
            return "unknown"
        digits = 2 if usd >= 0.1 or not usd else 4 if usd >= 0.0001 else 9
        return f"{'at least ' * bool(self.unpriced_calls or self.unmetered_calls)}${usd:,.{digits}f}"


@dataclass(frozen=True, slots=True)
class UsageReport:
    """`total` includes the rows that were left out. It is `incomplete` while the daemon has logs to read."""

    rows: tuple[UsageRow, ...]
    total: UsageRow
    rows_left_out: int = 0
    incomplete: bool = False


@dataclass(frozen=True, slots=True)
class Rating:
    """One author's latest feedback, which is event `seq`, on the reply at `target_seq`."""

    session: str
    target_seq: int
    score: float
    comment: str
    by: str
    seq: int
    time: float


class UsageCalls:
    _connection: Connection

    async def usage(
        self,
        by: str = "day",
        *,
        since: date | str = "",
        until: date | str = "",
        user: str = "",
        limit: int = 0,
    ) -> UsageReport:
        """The tenant's model calls by "day", "user", "agent", "model" or "label:KEY".

        `since` and `until` are days in UTC, and both count. `limit` is by default 1,000 rows.
        """
        request = build(pb.GetUsageRequest, by=by, since=str(since), until=str(until), user=user, limit=limit)
        return from_proto(await self._connection.call(lambda to: to.usage.GetUsage, request), UsageReport)

    async def feedback(
        self, session: str, score: float, *, at_seq: int = 0, comment: str = "", command_id: str | None = None
    ) -> int:
        """Score the reply at `at_seq`, by default the latest, and return the feedback's `seq`."""
        request = build(
            pb.GiveFeedbackRequest,
            session=session,
            at_seq=at_seq,
            score=score,
            comment=comment,
            command_id=command_id_or_new(command_id),
        )
        return (await self._connection.call(lambda to: to.usage.GiveFeedback, request)).seq

    async def ratings(
        self, *, session: str = "", min_score: float | None = None, max_score: float | None = None
    ) -> list[Rating]:
        """Each author's latest feedback on each reply, the newest session first."""
        found: list[Rating] = []
        request = build(
            pb.ListFeedbackRequest,
            session=session,
            min_score=min_score,
            max_score=max_score,
            page_size=_RATINGS_PER_PAGE,
        )
        while True:
            page = await self._connection.call(lambda to: to.usage.ListFeedback, request)
            items = tuple(from_proto(it, Rating) for it in page.ratings)
            found += Page(items, page.next_page_token, page.incomplete).whole_items()
            if not page.next_page_token:
                return found
            request.page_token = page.next_page_token
