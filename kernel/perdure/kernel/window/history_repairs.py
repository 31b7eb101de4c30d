"""Mends a history that a provider refuses, which it would otherwise refuse on every later turn.

Servers word their refusals as they please. So the repairs to try follow from what the request holds, and
the error only decides their order. A repair is kept if the provider then accepts the request, and is taken
back if it does not. Both those that are kept and those on trial are in the log, so a resumed run sends the
same request. A trial lapses with its turn, so a crash or a fork cannot leave it in force.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeAlias

from perdure.kernel.events import Compaction
from perdure.kernel.interfaces.contexts import Compactor, Context
from perdure.kernel.types.errors import AgentError, ContextOverflowError, ProviderError
from perdure.kernel.types.messages import Message
from perdure.kernel.types.model import ModelRequest, ModelResponse
from perdure.kernel.types.view import Entry, View, changes_between
from perdure.kernel.window import history_edits as edits
from perdure.kernel.window.compacting import compact
from perdure.kernel.window.turns import size, unread_start

_Step: TypeAlias = Literal["roles", "reasoning", "new_images", "images", "new_pdfs", "pdfs", "length"]

_KEPT = "perdure.history_repairs"
_ON_TRIAL = "perdure.history_repairs_on_trial"
_REFUSALS = (400, 413, 422)
_WINDOW_TOKENS_MIN = 1_500  # No model finds a shorter request too long.
_NUMBER = re.compile(r"(?<![\w.:/-])\d[\d,]{3,10}(?![\w:/-])")
_IMAGE_NOTE = "(An image was left out, because the model's provider refused it.)"
_WORDS: dict[_Step, str] = {
    "roles": "messages now alternate strictly between the user and the assistant",
    "reasoning": "its earlier reasoning is no longer sent back",
    "new_images": "the latest images were replaced by a note",
    "images": "the images so far were replaced by a note",
    "new_pdfs": "the latest PDFs were replaced by a note",
    "pdfs": "the PDFs so far were replaced by a note",
    "length": "older turns were archived. Set context_window to the model's real window",
}


@dataclass(frozen=True, slots=True)
class Repairs:
    """How a session's history is changed for one model. The log and the view keep the original."""

    model: str = ""
    alternate_roles: bool = False
    no_reasoning_before: int = 0  # These three name events by their seq.
    no_images_in: Sequence[int] = ()
    no_pdfs_in: Sequence[int] = ()

    @classmethod
    def of(cls, ctx: Context) -> "Repairs":
        """Those for the next request."""
        trial = _open_trial(ctx)
        return cls(**trial["repairs"]) if trial else cls.kept(ctx)

    @classmethod
    def kept(cls, ctx: Context) -> "Repairs":
        if stored := ctx.state.custom.get(_KEPT):
            repairs = cls(**json.loads(stored))
            if repairs.model == ctx.plan.model.id:  # Another model may well take what this one refused.
                return repairs
        return NO_REPAIRS

    def stored(self) -> dict[str, Any]:
        """Release 0.1.0 knows no PDFs, and may share the database during an upgrade."""
        return {name: value for name, value in asdict(self).items() if value or name != "no_pdfs_in"}

    def messages_of(self, view: View) -> tuple[Message, ...]:
        if not (self.no_reasoning_before or self.no_images_in or self.no_pdfs_in):
            return view.messages
        return tuple(map(self._message_of, view.entries))

    def arranged(self, encoded: ModelRequest) -> ModelRequest:
        """This comes after the codec, which may turn results into messages from the user."""
        return (
            replace(encoded, messages=edits.alternating(encoded.messages))
            if self.alternate_roles
            else encoded
        )

    def adding(self, step: _Step, ctx: Context) -> "Repairs":
        entries, repairs = ctx.state.view.entries, replace(self, model=ctx.plan.model.id)
        if step == "roles":
            return replace(repairs, alternate_roles=True)
        if step == "reasoning":
            return replace(repairs, no_reasoning_before=ctx.state.seq)
        if step == "length":
            return self
        start = unread_start(entries) if step.startswith("new_") else 0
        is_pdfs = step.endswith("pdfs")
        before, count = (self.no_pdfs_in, edits.pdfs_in) if is_pdfs else (self.no_images_in, edits.images_in)
        seqs = [
            entry.seq
            for index, entry in enumerate(entries)
            if (index >= start or entry.seq in before) and count(entry.message)
        ]
        return replace(repairs, no_pdfs_in=seqs) if is_pdfs else replace(repairs, no_images_in=seqs)

    def _message_of(self, entry: Entry) -> Message:
        message = entry.message
        if entry.seq < self.no_reasoning_before and message.role == "assistant":
            message = edits.without_reasoning(message)
        if entry.seq in self.no_pdfs_in:
            message = edits.without_pdfs(message)
        return edits.without_images(message, _IMAGE_NOTE) if entry.seq in self.no_images_in else message


NO_REPAIRS = Repairs()


async def repair_history(
    ctx: Context, refusal: AgentError, ask: Callable[[], Awaitable[ModelResponse]]
) -> ModelResponse:
    """Ask again with each repair that fits, at most nine times. Raise `refusal` if none helps."""
    error = _refusal_in(refusal)
    before, entries, hidden = Repairs.kept(ctx), list(ctx.state.view.entries), set(ctx.state.view.hidden_seqs)
    for steps in _trials(ctx, error, before) if error else ():
        try:
            if await _put_on_trial(ctx, before, steps, str(error)):
                return await ask()
        except (ProviderError, ContextOverflowError) as again:
            if not _refusal_in(again):
                raise
        finally:
            if _open_trial(ctx):  # It was not accepted.
                ctx.emit(_ON_TRIAL, None)
                # What an operator has hidden meanwhile must not come back.
                if "length" in steps and hidden == ctx.state.view.hidden_seqs:
                    _restore(ctx, entries)
    raise refusal


def keep_repairs_on_trial(ctx: Context, answered_by: str = "") -> None:
    """The request was accepted, so any repairs that were being tried stay."""
    if not (trial := _open_trial(ctx)):
        return
    repairs, before = Repairs(**trial["repairs"]), Repairs.kept(ctx)
    if answered_by not in ("", ctx.plan.model.id):  # What a fallback cannot see, the first model still may.
        repairs = replace(repairs, no_images_in=before.no_images_in, no_pdfs_in=before.no_pdfs_in)
    ctx.emit(_ON_TRIAL, None)
    if repairs != before:
        ctx.emit(_KEPT, repairs.stored())
    done = "; ".join(_WORDS[step] for step in trial["steps"])
    ctx.warn(f"the history was refused and has been repaired: {done}. {trial['error']}", "history_repaired")


def _open_trial(ctx: Context) -> dict[str, Any] | None:
    stored = ctx.state.custom.get(_ON_TRIAL)
    trial = json.loads(stored) if stored else None
    return trial if trial and trial["turn"] == _turn(ctx) else None


def _turn(ctx: Context) -> list[int | str]:
    return [ctx.state.runs, ctx.turn, ctx.plan.model.id]


def _refusal_in(error: AgentError) -> ProviderError | None:
    cause = error.__cause__ if isinstance(error, ContextOverflowError) else error
    if not isinstance(cause, ProviderError) or cause.fault in ("connection", "quota"):
        return None
    if cause.refused_part == "settings" or cause.status == 429:
        return None
    return cause if cause.status in _REFUSALS or cause.refused_part else None


def _trials(ctx: Context, error: ProviderError, before: Repairs) -> Iterator[Sequence[_Step]]:
    """Each repair alone, from the least lossy, and then all of them together."""
    view = ctx.state.view
    messages = before.messages_of(view)
    images = sum(map(edits.images_in, messages))
    new_images = sum(map(edits.images_in, messages[unread_start(view.entries) :]))
    pdfs = sum(map(edits.pdfs_in, messages))
    new_pdfs = sum(map(edits.pdfs_in, messages[unread_start(view.entries) :]))
    encoded = ctx.plan.codec.encode(ModelRequest(messages)).messages
    fits: dict[_Step, object] = {
        "roles": not before.alternate_roles and edits.alternating(encoded) != encoded,
        "reasoning": any(edits.is_reasoning(block) for message in messages for block in message.content),
        "new_images": new_images,
        "images": images > new_images,
        "new_pdfs": new_pdfs,
        "pdfs": pdfs > new_pdfs,
        "length": _compactor(ctx) is not None and view.tokens >= _WINDOW_TOKENS_MIN,
    }
    steps = [step for step in fits if fits[step]]
    suspect = error.refused_part or ("length" if _seems_too_long(ctx, error) else "")
    suspects = [step for step in steps if suspect and step.endswith(suspect)]
    if error.fault == "overflow":  # The compactor has had its try, and it leaves the latest images alone.
        steps = suspects = [step for step in steps if step.endswith(("images", "pdfs"))]
    elif error.status not in _REFUSALS:  # An outage must not cost a session its images.
        steps = suspects
    yield from ([step] for step in dict.fromkeys([*suspects, *steps]))
    steps = [step for step in steps if not (step.startswith("new_") and step[4:] in steps)]
    if len(lossless := [step for step in steps if step != "length"]) > 1:
        yield lossless
    if lossless and lossless != steps:
        yield steps


def _seems_too_long(ctx: Context, error: ProviderError) -> bool:
    """Whether the request is near the window, or the error names a number near the request's size."""
    tokens = ctx.state.view.tokens
    numbers = [int(number.replace(",", "")) for number in _NUMBER.findall(str(error))]
    return any(tokens / 2 <= limit <= tokens * 2 for limit in [ctx.plan.context_window, *numbers])


def _compactor(ctx: Context) -> Compactor | None:
    """The agent's own, or one that is among its middleware."""
    found: list[Any] = [getattr(layer, "compactor", layer) for layer in reversed(ctx.plan.middleware)]
    return next((each for each in found if hasattr(each, "compact")), None)


async def _put_on_trial(ctx: Context, repairs: Repairs, steps: Sequence[_Step], error: str) -> bool:
    """Return false if the conversation cannot be made shorter."""
    if "length" in steps and not (
        (compactor := _compactor(ctx)) and await compact(ctx, compactor, "overflow")
    ):
        return False
    for step in steps:
        repairs = repairs.adding(step, ctx)
    ctx.emit(_ON_TRIAL, {"turn": _turn(ctx), "repairs": repairs.stored(), "steps": steps, "error": error})
    return True


def _restore(ctx: Context, entries: Sequence[Entry]) -> None:
    view = ctx.state.view
    if splices := changes_between(view.entries, entries):
        after = round((size(entries) + view.overhead_tokens) * view.scale)
        ctx.effect.record(Compaction(splices, "overflow", tokens_before=view.tokens, tokens_after=after))
