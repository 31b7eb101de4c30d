"""How much of a model's window is left for messages."""

from dataclasses import dataclass

from perdure.kernel.interfaces.contexts import Context
from perdure.kernel.types.errors import ContextOverflowError
from perdure.kernel.window.turns import pinned_facts, size

HIGH_MARK = 0.65
LOW_MARK = 0.35

_READ_TOOL_TOKENS = 120


@dataclass(frozen=True, slots=True)
class Room:
    """A window in the units of `estimate_tokens`, and what the system prompt and tools take of it."""

    window: float
    overhead: int

    @classmethod
    def of(cls, ctx: Context) -> "Room":
        view = ctx.state.view
        window = ctx.plan.context_window / view.scale
        overhead = view.overhead_tokens + (0 if view.archived else _READ_TOOL_TOKENS)
        if not window_is_known(ctx):
            # A guessed window must not refuse an input: if it is too large, the provider will say so.
            needed = overhead + size(view.entries[index] for index in pinned_facts(view.entries))
            window = max(window, needed / HIGH_MARK)
        return cls(window, overhead)

    def at(self, mark: float = 1.0) -> float:
        """The tokens of messages that fill this share of the window."""
        return self.window * mark - self.overhead


def window_is_known(ctx: Context) -> bool:
    return bool(getattr(ctx.plan.model, "context_window", None))


def require_fit(ctx: Context, message_tokens: int) -> None:
    view = ctx.state.view
    tokens = round((message_tokens + view.overhead_tokens) * view.scale)
    if tokens > ctx.plan.context_window and window_is_known(ctx):
        raise ContextOverflowError(
            f"the latest input, with the system prompt and tools, needs about {tokens} tokens, but "
            f"{ctx.plan.model.id} has a window of {ctx.plan.context_window}. "
            "Send less at once, or use a model with a larger window."
        )
