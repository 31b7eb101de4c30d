"""Logs what a model is sent beyond the conversation: its prompt and tools, and what middleware changed."""

import functools
import hashlib
import json
from collections.abc import Sequence

from perdure.kernel.events import Configured, Custom
from perdure.kernel.interfaces.contexts import Context, ModelCallContext
from perdure.kernel.runtime.plan import Plan
from perdure.kernel.types.messages import Message
from perdure.kernel.types.model import ModelRequest, ToolSpec
from perdure.kernel.types.text import clean_text, dump_json
from perdure.kernel.window.archive import text_of

_MESSAGES = "perdure.messages_sent"
# A changed prompt's digest is the agent's own, this mark, and that of the prompt as it was sent.
_CHANGED = "/"


async def configure(ctx: Context, plan: Plan) -> tuple[ToolSpec, ...]:
    """Return this turn's tool specs, and log the model, prompt and tools if any has changed."""
    specs = await plan.specs_for(ctx)
    digest = _digest(plan.model.id, plan.codec.name, plan.system, specs)
    if digest != ctx.state.config_digest.partition(_CHANGED)[0]:
        ctx.effect.record(Configured(plan.model.id, plan.codec.name, plan.system, specs, digest))
    return specs


def log_changes(ctx: ModelCallContext, original: ModelRequest) -> bool:
    """Log how `ctx.request` differs from the one that middleware was given, and say if that was news."""
    sent, seq = ctx.request, ctx.state.seq
    model, codec, tools = ctx.plan.model.id, ctx.plan.codec.name, tuple(sent.tools)
    digest = ctx.state.config_digest.partition(_CHANGED)[0]
    if sent is not original and (sent.system, tools) != (original.system, original.tools):
        digest += _CHANGED + _digest(model, codec, sent.system, tools)
    if digest != ctx.state.config_digest:
        ctx.effect.record(Configured(model, codec, clean_text(sent.system), tools, digest))
    if sent.messages is not original.messages and tuple(sent.messages) != original.messages:
        _log_messages(ctx, sent.messages, original.messages)
    return ctx.state.seq != seq


def _log_messages(ctx: Context, sent: Sequence[Message], original: Sequence[Message]) -> None:
    """`order` lists ranges of the conversation, and keys of other messages. `new` has each text once."""
    known = {
        part
        for part in json.loads(ctx.state.custom.get(_MESSAGES, "{}")).get("order", ())
        if isinstance(part, str)
    }
    places = {message: index for index, message in enumerate(original)}
    order: list[list[int] | str] = []
    new: dict[str, dict[str, str]] = {}
    for message in sent:
        if (index := places.get(message)) is None:
            text = text_of(message)
            order.append(key := hashlib.sha256(f"{message.role}\0{text}".encode()).hexdigest()[:10])
            if key not in known:
                new[key] = {"role": message.role, "text": text}
        elif order and isinstance(last := order[-1], list) and last[1] == index:
            last[1] += 1
        else:
            order.append([index, index + 1])
    ctx.effect.record(Custom(_MESSAGES, dump_json({"order": order, "new": new})))


@functools.lru_cache(maxsize=256)
def _digest(model: str, codec: str, system: str, specs: tuple[ToolSpec, ...]) -> str:
    return hashlib.sha256(ascii((model, codec, system, specs)).encode()).hexdigest()[:16]
