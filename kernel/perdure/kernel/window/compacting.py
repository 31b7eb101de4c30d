"""Where a `Compactor` meets the log: what it changed becomes one `compaction` event."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from perdure.kernel.events import Compaction, ContextStatus, Diagnostic
from perdure.kernel.interfaces import contexts
from perdure.kernel.interfaces.middleware import Middleware, NextModelCall
from perdure.kernel.interfaces.tool import Tool
from perdure.kernel.types.errors import AgentError, ContextOverflowError, ProviderError, Superseded, describe
from perdure.kernel.types.messages import NO_USAGE, Message
from perdure.kernel.types.model import ModelResponse
from perdure.kernel.types.text import dump_json
from perdure.kernel.types.view import Entry, changes_between
from perdure.kernel.window.archive import Archiver, bare_entry, seq_range
from perdure.kernel.window.reading import read_spilled_tool
from perdure.kernel.window.turns import broken_pair, messages_of, size

_OVERFLOWED_TURN = "perdure.overflowed_turn"


@dataclass(slots=True)
class Draft(contexts.CompactionContext):
    """A compaction under way. It carries what plain messages cannot, also through a user's own compactor."""

    known: list[Entry] = field(default_factory=list)
    working_state: str | None = None
    level: int = 0


class Archiving(Middleware):
    """A layer that may archive text, and so must let the model read it back."""

    @property
    def archivers(self) -> Sequence[Archiver]:
        return getattr(getattr(self, "compactor", None), "archivers", ())

    async def tools(self, ctx: contexts.Context) -> Iterable[Tool]:
        """Offered from the first compaction that archives, which has changed the request anyway."""
        return (read_spilled_tool(),) if ctx.state.view.archived else ()


@dataclass(frozen=True)
class Compacting(Archiving):
    """Middleware that consults `compactor` before each model call, and logs only what it changed.

    A compactor that parts a call from its result ends the run with an error, and the view stays as it was.
    """

    compactor: contexts.Compactor

    async def before_model(self, ctx: contexts.TurnContext) -> None:
        await compact(ctx, self.compactor)


compaction = Compacting


async def compact(
    ctx: contexts.Context, compactor: contexts.Compactor, reason: Literal["pressure", "overflow"] = "pressure"
) -> bool:
    """Run a compactor within a turn, and return whether it changed the view."""
    draft = Draft(ctx.effect, ctx.plan, reason)
    event = Compaction(reason=reason)
    try:
        event = await _propose(draft, compactor) or event
    finally:
        if event.splices or draft.usage != NO_USAGE:  # A summary is paid for even if it is of no use.
            _record(draft, event)
    return bool(event.splices)


async def compact_on_request(ctx: contexts.Context, compactor: contexts.Compactor | None) -> None:
    """The job that answers a `compaction_requested` event, between turns."""
    await ctx.commit()
    request = ctx.state.compaction_request
    draft = Draft(ctx.effect, ctx.plan, "requested", request.instructions if request else "")
    event: Compaction | None = Compaction(reason="requested")
    try:
        if compactor is None:
            raise AgentError("the agent has no compactor")
        if prepare := getattr(ctx.plan.model, "prepare", None):
            await prepare()
        event = await _propose(draft, compactor)
    except Exception as error:
        ctx.record(Diagnostic(describe(error), "compaction_failed", "error"))
    if event is None or ctx.state.compaction_request != request:
        # Only a `requested` compaction settles a request, so this job will run again.
        event = replace(event or Compaction(), reason="pressure")
    _record(draft, event)


async def retry_on_overflow(
    ctx: contexts.ModelCallContext, next: NextModelCall, compactor: contexts.Compactor
) -> ModelResponse:
    """Call the model. If the request is too large, compact and have the call made again, once a turn."""
    try:
        return await next()
    except ProviderError as error:
        if error.fault != "overflow":
            raise
        turn = [ctx.state.runs, ctx.turn]
        tried = ctx.state.custom.get(_OVERFLOWED_TURN) == dump_json(turn)
        if tried or not await compact(ctx, compactor, "overflow"):
            raise ContextOverflowError(
                f"the request is too large for {ctx.model.id} even with the conversation cut to its "
                f"latest turn. Send less at once, or use a model with a larger window. It said: {error}"
            ) from error
    ctx.emit(_OVERFLOWED_TURN, turn)
    # Not `next` again: outer layers, such as one that redacts, must see the new request too.
    raise Superseded


def to_entries(messages: Sequence[Message], known: Sequence[Entry] = ()) -> list[Entry]:
    """Find each message's entry among `known`. A changed call or result keeps its place in the log."""
    same: dict[int, list[Entry]] = {}
    for entry in known:
        same.setdefault(id(entry.message), []).append(entry)
    has_new = any(id(message) not in same for message in messages)
    by_call = {_call_key(entry.message): entry for entry in known} if has_new else {}
    entries = []
    for message in messages:
        if found := same.get(id(message)):
            entries.append(found.pop(0) if len(found) > 1 else found[0])
        elif (key := _call_key(message)) and key in by_call:
            entries.append(replace(by_call[key], message=message))
        else:
            entries.append(bare_entry(message))
    return entries


def entries_in(ctx: contexts.CompactionContext | None, messages: Sequence[Message]) -> list[Entry]:
    """For a built-in compactor: the entries behind the messages that it was given."""
    return to_entries(messages, ctx.known if isinstance(ctx, Draft) else ())


def hand_back(ctx: contexts.CompactionContext | None, entries: Sequence[Entry]) -> list[Message]:
    """For a built-in compactor: its result, with the references in it remembered."""
    if isinstance(ctx, Draft):
        known = set(map(id, ctx.known))
        ctx.known += [entry for entry in entries if id(entry) not in known]
    return messages_of(entries)


async def _propose(draft: Draft, compactor: contexts.Compactor) -> Compaction | None:
    """The event for what `compactor` wants. `None` if an event was hidden meanwhile, which it may quote."""
    old, messages = list(draft.state.view.entries), draft.messages
    draft.known += old
    kept = await compactor.compact(messages, draft)
    if kept is messages:
        return Compaction(reason=draft.reason)
    name = type(compactor).__name__
    if not isinstance(kept, Sequence) or not all(isinstance(message, Message) for message in kept):
        raise AgentError(f"compactor {name} must return a sequence of Message; nothing was changed")
    if messages and not kept:
        raise AgentError(f"compactor {name} left no message at all; nothing was changed")
    if (problem := broken_pair(kept)) and not broken_pair(messages):
        raise AgentError(
            f"compactor {name} kept {problem}; nothing was changed. Cut only where split_turns does."
        )
    view = draft.state.view
    if view.entries[: len(old)] != old:
        return None
    splices = changes_between(old, to_entries(kept, draft.known))
    if not splices:
        return Compaction(reason=draft.reason)
    removed = [entry for splice in splices for entry in old[splice.start : splice.end]]
    freed = size(removed) - size(entry for splice in splices for entry in splice.entries)
    after = round((view.estimated_tokens - freed + view.overhead_tokens) * view.scale)
    return Compaction(
        splices, draft.reason, *seq_range(removed), view.tokens, after, working_state=draft.working_state
    )


def _record(draft: Draft, event: Compaction) -> None:
    if not event.splices:
        event = replace(event, tokens_before=draft.state.view.tokens, tokens_after=draft.state.view.tokens)
    draft.record(replace(event, usage=draft.usage, model=draft.model_called))
    if event.splices and draft.level:
        draft.record(ContextStatus(draft.level, event.tokens_after, draft.plan.context_window))


def _call_key(message: Message) -> tuple[str, str] | None:
    ids = [call.id for call in message.tool_calls] or [result.call_id for result in message.tool_results]
    return (message.role, ids[0]) if ids else None
