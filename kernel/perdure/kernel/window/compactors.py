"""Compactors with one simple rule each, for those who do not want the `ContextEngine`."""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from perdure.kernel.events import Diagnostic
from perdure.kernel.interfaces.contexts import CompactionContext, Compactor, ModelCallContext
from perdure.kernel.interfaces.middleware import NextModelCall
from perdure.kernel.interfaces.strategies import ModelProvider
from perdure.kernel.types.errors import AgentError, describe
from perdure.kernel.types.messages import Message
from perdure.kernel.types.model import ModelResponse
from perdure.kernel.types.tokens import estimate_tokens
from perdure.kernel.types.view import Entry
from perdure.kernel.window import archive
from perdure.kernel.window.compacting import Archiving, entries_in, hand_back, retry_on_overflow
from perdure.kernel.window.levels import Reduction
from perdure.kernel.window.passes import (
    HardTrim,
    MicroPass,
    Pass,
    SnipPass,
    ToolResultBudgetPass,
    apply_passes,
    cut_results,
)
from perdure.kernel.window.planner import PlanningRequest, summarise
from perdure.kernel.window.projection import facts_of, segments_of
from perdure.kernel.window.room import HIGH_MARK, Room, require_fit
from perdure.kernel.window.turns import inputs, old_turns, oldest, pinned_facts, size

_STRUCTURAL_PASSES = (ToolResultBudgetPass(), SnipPass(), MicroPass())
_FAILURES = "perdure.summary_failures"
_FAILURES_MAX = 2


@dataclass(frozen=True)
class PassCompactor:
    """A `Compactor` that runs `passes` before each model call, and calls no model.

    By default they are `tool_result_budget_pass`, `snip_pass` and `micro_pass`.
    """

    passes: Sequence[Pass] = _STRUCTURAL_PASSES

    @property
    def archivers(self) -> Sequence[archive.Archiver]:
        spilling = [step for step in self.passes if isinstance(step, ToolResultBudgetPass)]
        return [step.store for step in spilling if step.store is not None]

    async def compact(
        self, messages: Sequence[Message], ctx: CompactionContext | None = None
    ) -> list[Message]:
        return hand_back(ctx, apply_passes(self.passes, entries_in(ctx, messages)))


@dataclass(frozen=True)
class TokenBudgetCompactor:
    """A `Compactor` that drops the oldest whole turns until the messages fit in `max_tokens`.

    The user's latest message and the latest turn always stay, if need be with its results cut to previews.
    """

    max_tokens: int

    def __post_init__(self) -> None:
        if self.max_tokens < 1:
            raise ValueError("max_tokens must be at least 1")

    async def compact(
        self, messages: Sequence[Message], ctx: CompactionContext | None = None
    ) -> list[Message]:
        entries = entries_in(ctx, messages)
        if (excess := size(entries) - self.max_tokens) > 0:
            entries = archive.without(
                entries, oldest(entries, excess + archive.MARKER_TOKENS, inputs(entries)[-1:])
            )
            entries = cut_results(entries, size(entries) - self.max_tokens)
        return hand_back(ctx, entries)


@dataclass(frozen=True)
class LlmCompactor:
    """A `Compactor` that has `model`, or the agent's own, summarise all but the last `keep_turns` turns.

    It acts on request, or when the messages pass `threshold_tokens` (by default, when a request would fill
    65 % of the window). `instructions` say what matters to the summary. The user's first and latest
    messages stay as they are, and a result too large for the window is spilled first.

    A summary that fails or is no shorter is not used. After two in a row, that session pays for no more
    and falls back to the structural passes, until a compaction on request succeeds.
    """

    model: ModelProvider | None = None
    _: KW_ONLY
    threshold_tokens: int | None = None
    keep_turns: int = 3
    instructions: str = ""
    timeout_s: float = 120.0

    def __post_init__(self) -> None:
        if not isinstance(self.model, ModelProvider | None):
            raise TypeError(f"model must be a ModelProvider, not {self.model!r}")

    async def compact(self, messages: Sequence[Message], ctx: CompactionContext) -> Sequence[Message]:
        view = Reduction(entries_in(ctx, messages), Room.of(ctx))
        threshold = min(self.threshold_tokens or view.room.at(HIGH_MARK), view.room.at())
        pressed = ctx.reason == "pressure"
        if pressed and view.tokens <= threshold:
            return messages
        await view.spill_oversized()
        failures, tried_seq = json.loads(ctx.state.custom.get(_FAILURES, "[0, 0]"))
        latest_seq = archive.seq_range(view.entries)[1]
        may_pay = failures < _FAILURES_MAX and tried_seq != latest_seq and view.tokens > threshold
        if (may_pay or not pressed) and (turns := self._turns(view.entries, threshold / 5 if pressed else 0)):
            try:
                view.entries = await self._summarised(view.entries, turns, ctx, int(threshold / 2))
            except Exception as error:
                failures += 1
                ctx.emit(_FAILURES, [failures, latest_seq])
                ctx.record(_failure(error, failures))
            else:
                if failures:
                    ctx.emit(_FAILURES, [failures := 0, 0])
        if view.tokens > (threshold if failures >= _FAILURES_MAX else view.room.at()):
            view.entries = apply_passes(_STRUCTURAL_PASSES, view.entries)
            if view.tokens > threshold:
                await view.archive_oldest(threshold / 2)
        if view.tokens > view.room.at():
            await view.keep_facts_alone()
        if ctx.reason != "requested":
            require_fit(ctx, view.tokens)
        return hand_back(ctx, view.entries)

    def _turns(self, entries: Sequence[Entry], tokens_min: float) -> list[list[int]]:
        """The turns to summarise: none, if too little is new since the last summary to be worth a call."""
        pinned = pinned_facts(entries)
        turns = [[i for i in turn if i not in pinned] for turn in old_turns(entries, self.keep_turns)]
        new = size(entries[index] for turn in turns for index in turn if entries[index].origin != "summary")
        return [turn for turn in turns if turn] if new > tokens_min else []

    async def _summarised(
        self, entries: list[Entry], turns: list[list[int]], ctx: CompactionContext, tokens_max: int
    ) -> list[Entry]:
        instructions = "\n".join(filter(None, [self.instructions, ctx.instructions]))
        facts = facts_of(entries, pinned_facts(entries))
        request = PlanningRequest(segments_of(entries, turns), facts, "", instructions, tokens_max)
        async with asyncio.timeout(self.timeout_s):
            text = await summarise(request, ctx, self.model)
        covered = {index: entries[index] for turn in turns for index in turn}
        if estimate_tokens(text) + archive.MARKER_TOKENS // 2 >= size(covered.values()):
            raise AgentError("the summary was no shorter than the turns that it covers")
        ref = archive.log_reference(covered.values())
        heading = f"[Summary of earlier turns{f'. In full: read_spilled ref {ref}' if ref else ''}]"
        return archive.replaced(
            entries, covered, archive.standing_for(covered.values(), f"{heading}\n{text}", "summary", ref)
        )


@dataclass(frozen=True)
class ReactiveCompaction(Archiving):
    """Middleware that answers a provider's overflow error by trimming hard and calling once more.

    The trim is `reactive_trim`, or else `compactor`. If it changes nothing, or the second request
    overflows too, the run ends with `ContextOverflowError`. The `ContextEngine` does this by itself.
    """

    compactor: Compactor = PassCompactor((HardTrim(),))

    async def wrap_model_call(self, ctx: ModelCallContext, next: NextModelCall) -> ModelResponse:
        return await retry_on_overflow(ctx, next, self.compactor)


default_compactor = PassCompactor
token_budget_compactor = TokenBudgetCompactor
llm_compactor = LlmCompactor
reactive_compaction = ReactiveCompaction


def _failure(error: Exception, failures: int) -> Diagnostic:
    if failures < _FAILURES_MAX:
        return Diagnostic(f"a summary was not used: {describe(error)}", "summary_failed", "warning")
    message = (
        f"{failures} summaries in a row failed, so old turns are now archived instead: {describe(error)}"
    )
    return Diagnostic(message, "summaries_stopped", "error")
