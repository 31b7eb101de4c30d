"""The record of decisions. `decisions.proto` describes each field."""

from dataclasses import dataclass
from typing import Any

from perdure.client.connection import Connection, build
from perdure.client.records import PAGE_SIZE_MAX, Page
from perdure.kernel import Requirement
from perdure.kernel.events import MatchedRule
from perdure.kernel.internal import parse_object
from perdure.v1 import decisions_pb2 as pb
from perdure.wire import from_proto


@dataclass(frozen=True, slots=True)
class RecordedVote:
    """One person's answer to a request, and the groups that they were in."""

    by: str
    groups: tuple[str, ...]
    time: float
    decision: str


@dataclass(frozen=True, slots=True)
class RecordedEscalation:
    """From `time`, the groups in `to` could answer as well."""

    to: tuple[str, ...]
    time: float


@dataclass(frozen=True, slots=True)
class Decision:
    """A closed request: who answered, when and why, and how the call ended. Its text is redacted."""

    id: str
    session: str
    agent: str
    ancestors: tuple[str, ...]
    seq: int
    asked_at: float
    kind: str
    prompt: str
    rules: tuple[MatchedRule, ...]
    call_id: str
    tool: str
    arguments: str
    edited_arguments: str
    decision: str
    by: str
    decided_at: float
    reason: str
    always: str
    votes: tuple[RecordedVote, ...]
    escalations: tuple[RecordedEscalation, ...]
    ran: bool
    outcome: str
    ended_at: float
    ended_seq: int
    shortened: bool
    requirements: tuple[Requirement, ...]
    started_by: str

    @property
    def input(self) -> dict[str, Any]:
        """The call's arguments as they were asked about."""
        return parse_object(self.arguments or "{}")

    @property
    def edited_input(self) -> dict[str, Any] | None:
        """An approver's edit of them, if there was one."""
        return parse_object(self.edited_arguments) if self.edited_arguments else None

    @property
    def input_as_run(self) -> dict[str, Any] | None:
        """What the tool was started with, or `None` if this decision did not start it."""
        return parse_object(self.edited_arguments or self.arguments or "{}") if self.ran else None


class DecisionCalls:
    _connection: Connection

    async def decisions(
        self,
        *,
        search: str = "",
        by: str = "",
        agent: str = "",
        session: str = "",
        tool: str = "",
        decision: str = "",
        since: float = 0.0,
        until: float = 0.0,
        limit: int | None = None,
    ) -> list[Decision]:
        """Closed requests, the latest decision first. `by` is anyone who voted, and times are Unix time.

        It is refused as `busy` while the daemon has logs still to read. `decisions_page` gives what there is.
        """
        found: list[Decision] = []
        token = ""
        while limit is None or len(found) < limit:
            page = await self.decisions_page(
                search=search,
                by=by,
                agent=agent,
                session=session,
                tool=tool,
                decision=decision,
                since=since,
                until=until,
                page_size=PAGE_SIZE_MAX if limit is None else min(PAGE_SIZE_MAX, limit - len(found)),
                page_token=token,
            )
            found += page.whole_items()
            if not (token := page.next_page_token):
                break
        return found

    async def decisions_page(
        self,
        *,
        search: str = "",
        by: str = "",
        agent: str = "",
        session: str = "",
        tool: str = "",
        decision: str = "",
        since: float = 0.0,
        until: float = 0.0,
        page_size: int = 0,
        page_token: str = "",
    ) -> Page[Decision]:
        """One page of `decisions`."""
        request = build(
            pb.ListDecisionsRequest,
            search=search,
            by=by,
            agent=agent,
            session=session,
            tool=tool,
            decision=decision,
            since=since,
            until=until,
            page_size=page_size,
            page_token=page_token,
        )
        page = await self._connection.call(lambda to: to.decisions.ListDecisions, request)
        items = tuple([from_proto(item, Decision) for item in page.decisions])
        return Page(items, page.next_page_token, page.incomplete)
