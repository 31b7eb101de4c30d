"""The budgets that sessions share: checking them before a turn, and letting parked runs go on."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from weakref import WeakValueDictionary

from perdure.kernel import InputResolved, RefusedError, User
from perdure.kernel.internal import SHARED_BUDGET_MARK, Log, SessionCommand, Shortfall
from perdure.server.config import Config
from perdure.server.failures import reported, warn_now_and_then
from perdure.server.hints import Hints
from perdure.server.sessions.budget_rules import shortfall_of
from perdure.storage import Database, StorageError
from perdure.storage.queries.requests import requests_ending
from perdure.storage.usage.spending import Spending, read_spending

_REVIEW_INTERVAL_S = 30.0  # For a run that parked just as its budget was raised, or whose raiser died.
_BACKLOG_WAIT_S = 1.0


@dataclass(eq=False)
class _Reads:
    """Those of one user's or one tenant's spending. Checks that wait together share the next one."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    begun: int = 0
    latest: tuple[int, Spending] | None = None


class Budgets:
    def __init__(self, database: Database, config: Config) -> None:
        self._database = database
        self._reads: WeakValueDictionary[tuple[str, User | None], _Reads] = WeakValueDictionary()
        self._reviews = Hints[None](_REVIEW_INTERVAL_S)
        self._budgets = config.budgets
        self._has_had_any = bool(config.budgets)

    def configure(self, config: Config) -> None:
        self._budgets = config.budgets
        self._has_had_any |= bool(config.budgets)
        self.review()

    def review(self) -> None:
        """A cap may have risen, so look at the parked runs soon."""
        self._reviews.add()

    def apply_to(self, user: User | None) -> bool:
        return bool(self._budgets) and any(user or it.per == "tenant" for it in self._budgets.values())

    async def shortfall(self, tenant: str, user: User | None) -> Shortfall | None:
        """Of the budgets that are spent, the one whose window turns last."""
        found: list[Shortfall | None] = []
        for per, spender in (("user", user and User(user.id, user.issuer)), ("tenant", None)):
            budgets = {name: it for name, it in self._budgets.items() if it.per == per}
            if budgets and (spender or per == "tenant"):
                spending = await self._spending(tenant, spender)
                whose = spender.id if spender else tenant
                found += [shortfall_of(name, it, spending, _today(), whose) for name, it in budgets.items()]
        return max(filter(None, found), key=lambda it: it.until, default=None)

    async def keep_releasing(
        self, submit: Callable[[tuple[str, str], SessionCommand], Awaitable[int]]
    ) -> None:
        """A parked run holds nothing that could look for itself. Once released, it is checked again."""
        is_reviewed = False  # Even with no budgets, runs may be parked under those of an earlier config.
        while True:
            await self._reviews.take()
            if self._has_had_any or not is_reviewed:
                with reported("reviewing budgets", StorageError):
                    await self._release(submit)
                    is_reviewed = True

    async def _release(self, submit: Callable[[tuple[str, str], SessionCommand], Awaitable[int]]) -> None:
        place = "", 0
        while parked := await requests_ending(self._database, SHARED_BUDGET_MARK, place):
            is_spent: dict[tuple[str, User | None], bool] = {}
            for row in parked:
                spender = row["tenant"], User(row["user_id"], row["user_issuer"]) if row["user_id"] else None
                if spender not in is_spent:
                    is_spent[spender] = bool(await self.shortfall(*spender))
                if not is_spent[spender]:
                    closed = InputResolved(row["id"], "withdrawn", "the budget has room again")
                    with reported("releasing a run from its budget", RefusedError):
                        await submit((row["tenant"], row["session"]), Log(closed))
            place = parked[-1]["tenant"], parked[-1]["session_key"]

    async def _spending(self, tenant: str, user: User | None) -> Spending:
        reads = self._reads.setdefault((tenant, user), _Reads())
        too_early = reads.begun  # A read that is under way may lack the asker's last call.
        async with reads.turn:
            while not (reads.latest and reads.latest[0] > too_early):
                reads.begun += 1
                if spending := await read_spending(self._database, tenant, user, _today()):
                    reads.latest = reads.begun, spending
                else:
                    warn_now_and_then("runs under a budget wait until the logs are metered")
                    await asyncio.sleep(_BACKLOG_WAIT_S)
            return reads.latest[1]


def _today() -> date:
    return datetime.now(UTC).date()
