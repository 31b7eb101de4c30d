"""Where a `Compactor` meets the log."""

from dataclasses import dataclass

from perdure.kernel.contexts import CompactionContext, TurnContext
from perdure.kernel.effect import Effect
from perdure.kernel.errors import describe
from perdure.kernel.events import Compaction, Diagnostic
from perdure.kernel.middleware import Middleware
from perdure.kernel.strategies import Compactor
from perdure.kernel.view import Entry, changes_between


@dataclass(frozen=True)
class Compacting(Middleware):
    """Middleware that consults `compactor` before each model call, and logs what it changed."""

    compactor: Compactor

    async def before_model(self, ctx: TurnContext) -> None:
        await compact(CompactionContext(ctx.effect, ctx.plan), self.compactor)


compaction = Compacting


async def compact(ctx: CompactionContext, compactor: Compactor) -> None:
    old = list(ctx.state.view.entries)
    known = {id(entry.message): entry for entry in old}
    kept = await compactor.compact(ctx.messages, ctx)
    new = [known.get(id(message)) or Entry(message, "summary") for message in kept]
    if splices := changes_between(old, new):
        ctx.record(Compaction(splices, ctx.reason, usage=ctx.usage))


async def compact_on_request(effect: Effect) -> None:
    await effect.commit()
    request = effect.session.state.compaction_request
    ctx = CompactionContext(effect, effect.plan, "requested", request.instructions if request else "")
    try:
        if effect.plan.compactor:
            await compact(ctx, effect.plan.compactor)
    except Exception as error:
        effect.record(Diagnostic(describe(error), "compaction_failed", "error"))
    if effect.session.state.compaction_request is request:
        effect.record(Compaction(reason="requested"))
