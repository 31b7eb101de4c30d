"""The compactor that an agent has by default."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass

from perdure.kernel.events import Diagnostic
from perdure.kernel.interfaces.contexts import CompactionContext, Context, ModelCallContext, TurnContext
from perdure.kernel.interfaces.middleware import NextModelCall
from perdure.kernel.interfaces.strategies import ModelProvider
from perdure.kernel.types.errors import describe
from perdure.kernel.types.messages import Message
from perdure.kernel.types.model import ModelResponse
from perdure.kernel.types.view import Entry
from perdure.kernel.window import compacting
from perdure.kernel.window.archive import Archiver
from perdure.kernel.window.levels import Reduction
from perdure.kernel.window.planner import Planner, PlanningRequest, make_plan
from perdure.kernel.window.projection import facts_of, segments_of
from perdure.kernel.window.room import HIGH_MARK, LOW_MARK, Room, require_fit
from perdure.kernel.window.turns import inputs, size

_FAILURES = "perdure.planner_failures"
_FAILURES_MAX = 2


@dataclass(frozen=True, kw_only=True)
class ContextEngine(compacting.Archiving):
    """A `Compactor` that keeps a session within its model's window for as long as it runs.

    It changes nothing until a request would fill `high_mark` of the window, so that each request extends
    the last. Then it goes down these levels until the request is under `low_mark`:

    1. Results that the model has read go to the `archiver`, leaving a preview and a reference.
    2. Repeated notices are dropped.
    3. The `planner`, a function or a model, keeps, summarises or archives each old segment. If it fails,
       gives an invalid plan or outlasts `planner_timeout_s`, a warning is logged and the next level runs.
       After two failures in a row, that session asks it again only for a compaction on request.
    4. The oldest turns go to the archiver. The user's goal and constraints stay, word for word.
    5. Only on overflow: those facts and the latest turn. If even they cannot fit, `ContextOverflowError`.

    The default archiver is the session's own log. An engine holds no state, so agents can share one.
    """

    planner: Planner | ModelProvider | None = None
    archiver: Archiver | None = None
    high_mark: float = HIGH_MARK
    low_mark: float = LOW_MARK
    planner_timeout_s: float = 120.0

    def __post_init__(self) -> None:
        if not 0 < self.low_mark < self.high_mark <= 1:
            raise ValueError("the marks are shares of the window: 0 < low_mark < high_mark <= 1")
        if not (self.planner is None or callable(self.planner) or isinstance(self.planner, ModelProvider)):
            raise TypeError(f"planner must be a function or a ModelProvider, not {self.planner!r}")

    @property
    def archivers(self) -> Sequence[Archiver]:
        return () if self.archiver is None else (self.archiver,)

    async def before_model(self, ctx: TurnContext) -> None:
        if self._is_full(ctx):
            await compacting.compact(ctx, self)

    async def wrap_model_call(self, ctx: ModelCallContext, next: NextModelCall) -> ModelResponse:
        return await compacting.retry_on_overflow(ctx, next, self)

    async def compact(self, messages: Sequence[Message], ctx: CompactionContext) -> Sequence[Message]:
        if ctx.reason == "pressure" and not self._is_full(ctx):
            return messages
        entries = compacting.entries_in(ctx, messages)
        view = Reduction(list(entries), Room.of(ctx), self.archiver)
        if ctx.reason == "overflow":
            await view.keep_latest_turn()
            level = 5
        else:
            level = await self._descend(view, ctx)
        if (tokens := view.tokens) > view.room.at():
            await view.keep_facts_alone()
            tokens, level = view.tokens, 5
        if tokens >= (before := size(entries)) and not (
            isinstance(ctx, compacting.Draft) and ctx.working_state
        ):
            view.entries, tokens = entries, before
        if ctx.reason != "requested":
            require_fit(ctx, tokens)
        if isinstance(ctx, compacting.Draft):
            ctx.level = level
        return compacting.hand_back(ctx, view.entries)

    def _is_full(self, ctx: Context) -> bool:
        return ctx.state.view.tokens >= ctx.plan.context_window * self.high_mark

    async def _descend(self, view: Reduction, ctx: CompactionContext) -> int:
        """Go down levels 1 to 4, and return the last one needed."""
        target, requested = view.room.at(self.low_mark), ctx.reason == "requested"
        if not await view.spill_oversized(self.high_mark) and not requested and self._gains_little(view):
            return 0
        if requested:
            target = min(target, view.tokens / 2)
        plans = self.planner is not None or bool(ctx.instructions)
        whole = {entry.seq: entry for entry in view.entries if entry.origin in ("tool", "task") and entry.seq}

        def is_enough() -> bool:
            return view.tokens <= target and not (requested and plans)

        await view.spill_read_results(target)
        if is_enough():
            return 1
        view.drop_repeated_notices()
        if is_enough():
            return 2
        if plans and await self._plan(view, ctx, target, whole) and (requested or is_enough()):
            target = view.room.at(self.low_mark)
            if view.tokens <= target:
                return 3
        await view.archive_oldest(target)
        return 4

    def _gains_little(self, view: Reduction) -> bool:
        """When what must stay is itself over the low mark, the marks apply to the room above it.

        Otherwise a large input would mean a compaction, and perhaps a paid plan, on every turn.
        """
        floor, share = view.floor_tokens, (self.high_mark - self.low_mark) / (1 - self.low_mark)
        tokens, room = view.tokens, view.room.at()
        return tokens < floor + (room - floor) * share and tokens <= room

    async def _plan(
        self, view: Reduction, ctx: CompactionContext, target: float, whole: dict[int, Entry]
    ) -> bool:
        failures = self._failures(ctx)
        if failures >= _FAILURES_MAX and ctx.reason != "requested":
            return False
        if not (segments := view.segments(recent_tokens=target / 3)):
            return False
        # The planner reads results as they were before this compaction cut them to previews.
        entries = [entry if entry.last_seq else whole.get(entry.seq, entry) for entry in view.entries]
        request = PlanningRequest(
            segments_of(entries, segments),
            facts_of(entries, view.pinned.intersection(inputs(entries))),
            ctx.state.view.working_state,
            ctx.instructions,
            tokens_max=int(view.room.window * self.low_mark / 3),
        )
        try:
            async with asyncio.timeout(self.planner_timeout_s):
                plan = await make_plan(self.planner, request, ctx)
        except Exception as error:
            self._record_failure(ctx, error, failures + 1)
            return False
        if failures:
            ctx.emit(_FAILURES, [self._planner_name, 0])
        await view.follow(plan, segments)
        if isinstance(ctx, compacting.Draft):
            ctx.working_state = plan.working_state
        return True

    @property
    def _planner_name(self) -> str:
        """The same after a restart, so that failures are held against this planner and not its successor."""
        if isinstance(self.planner, ModelProvider):
            return self.planner.id
        return str(getattr(self.planner, "__qualname__", type(self.planner).__qualname__))

    def _failures(self, ctx: Context) -> int:
        name, failures = json.loads(ctx.state.custom.get(_FAILURES, '["", 0]'))
        return int(failures) if name == self._planner_name else 0

    def _record_failure(self, ctx: Context, error: Exception, failures: int) -> None:
        if self.planner is not None:
            ctx.emit(_FAILURES, [self._planner_name, failures])
        if failures < _FAILURES_MAX:
            ctx.warn(
                f"old turns were archived without a plan or summary: {describe(error)}", "planner_failed"
            )
        else:
            message = (
                f"{failures} plans in a row failed, so old turns are now archived without: {describe(error)}"
            )
            ctx.record(Diagnostic(message, "planner_stopped", "error"))


create_context_engine = ContextEngine
