"""The first half of a turn: hooks, the request, the middleware onion, and the reply."""

import asyncio
import contextlib
import functools
import hashlib
from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.budget import capped_by_cost_alone
from perdure.kernel.contexts import ModelCallContext, TurnContext
from perdure.kernel.effect import Effect
from perdure.kernel.errors import CodecError, ProviderError, describe
from perdure.kernel.messages import NO_USAGE, Message, ToolCall, Usage
from perdure.kernel.middleware import bad_return, compose, run_lifecycle
from perdure.kernel.model import ModelRequest, ModelResponse, ToolSpec
from perdure.kernel.partial import PartialReply
from perdure.kernel.streams import read_stream
from perdure.kernel.text import clean_text, dump_json, parse_object

_ATTEMPTS_MAX = 50  # In one turn, across retries and restarts.


async def call_model(effect: Effect) -> None:
    attempts = _Attempts(effect)
    try:
        await _take_turn(effect, attempts)
    except asyncio.CancelledError as error:
        attempts.interrupt()
        effect.reraise_cancellation(error)
        effect.record(e.ErrorEvent("something that the model call was waiting for was cancelled"))
    except Exception as error:
        if effect.closed:
            return
        attempts.end(error=describe(error))
        run = effect.session.state.run
        if isinstance(error, CodecError) and run and run.repairs < effect.plan.max_repairs:
            effect.record(e.Repair(describe(error), clean_text(effect.plan.codec.repair_prompt(error))))
        else:
            effect.session.error = error
            status = error.status if isinstance(error, ProviderError) else None
            effect.record(e.ErrorEvent(describe(error), type(error).__name__, status))


async def _take_turn(effect: Effect, attempts: "_Attempts") -> None:
    session, plan = effect.session, effect.plan
    ctx = TurnContext(effect, plan)
    if prepare := getattr(plan.model, "prepare", None):
        await prepare()
    specs = await _configure(ctx)
    if attempts.logged == 0:  # Otherwise the hooks' work is in the log, and the request must not change.
        seq = session.state.seq
        if ctx.turn == 1:
            await run_lifecycle(plan.middleware, "before_agent", ctx)
        for hook in plan.before_model:
            await hook(ctx)
        if session.state.seq != seq:
            specs = await _configure(ctx)
    await attempts.start()
    request = ModelRequest(ctx.messages, plan.system, specs, output_schema=plan.output.schema)
    onion = compose(plan.model_wrappers, attempts.call)
    response = await onion(ModelCallContext(effect, plan, request, attempts.show, plan.model))
    if not isinstance(response, ModelResponse):
        raise bad_return("wrap_model_call", response)
    attempts.end(response.usage, response.finish_reason)  # If a layer answered in the model's place.
    message = _with_our_ids(response.message, session.state.calls_made)
    calls = message.tool_calls
    if not calls:
        plan.output.parse(message.text)
    effect.record(e.MessageEvent(message), *[e.ToolUse(call.id, call.name, call.arguments) for call in calls])


class _Attempts:
    """The innermost layer: each entry is one logged attempt at the provider."""

    def __init__(self, effect: Effect) -> None:
        self._effect = effect
        self._open = False

    @property
    def logged(self) -> int:
        run = self._effect.session.state.run
        return run.turn.attempts if run and run.turn else 0

    async def start(self) -> None:
        if self.logged >= _ATTEMPTS_MAX:
            raise ProviderError(f"gave up after {_ATTEMPTS_MAX} attempts at one model call")
        self._effect.announce(e.ModelCallStart(self.logged + 1))
        self._open = True
        partial = PartialReply(self._effect.session.state.seq)
        await self._effect.begin()
        self._effect.session.partial = partial

    async def call(self, ctx: ModelCallContext) -> ModelResponse:
        if not self._open:
            await self.start()
        codec = ctx.plan.codec
        visible = codec.text_filter(ctx.request)

        def sink(delta: e.Delta) -> None:
            if not isinstance(delta, e.TextDelta):
                ctx.sink(delta)
            elif text := visible(delta.text):
                ctx.sink(e.TextDelta(text))

        usage = NO_USAGE
        try:
            response = await read_stream(ctx.model, codec.encode(ctx.request), sink)
            usage = response.usage
            message = codec.decode(response, ctx.request)
        except Exception as error:
            self.end(usage, error=describe(error))
            raise
        model = response.model or ctx.model.id
        estimate = self._estimate(ctx, usage)
        self.end(
            usage, response.finish_reason, "" if model == ctx.plan.model.id else model, estimate=estimate
        )
        if usage.cost_usd is None and ctx.turn == 1 and capped_by_cost_alone(ctx.state, ctx.plan.limits):
            ctx.warn(
                f"max_cost_usd does not count calls of {model}, whose price is unknown. Set max_tokens too.",
                "cost_unknown",
            )
        return response if message is response.message else replace(response, message=message)

    def show(self, delta: e.Delta) -> None:
        session = self._effect.session
        if self._open and not self._effect.closed:
            session.host.show_delta(session.partial.add(type(delta), clean_text(delta.text)))

    def end(
        self, usage: Usage = NO_USAGE, finish: str = "", model: str = "", error: str = "", estimate: int = 0
    ) -> None:
        if self._open and not self._effect.closed:
            self._open = False
            self._effect.record(e.ModelCallEnd(usage, finish, model, error, estimate))
            self._effect.session.partial = PartialReply()

    def interrupt(self) -> None:
        """A cancelled run keeps the text so far. One that is only moving to another process does not."""
        session = self._effect.session
        text, run = session.partial.text, session.state.run
        if not self._open or self._effect.closed:
            return
        self.end(finish="interrupted", error="" if run and run.aborting else "the call was interrupted")
        if run and run.aborting and text.strip():
            self._effect.record(e.MessageEvent(Message.assistant(text), interrupted=True))

    def _estimate(self, ctx: ModelCallContext, usage: Usage) -> int:
        """Our own count of the request, for the view to calibrate by, unless the server cut the prompt."""
        view = ctx.state.view
        if len(ctx.request.messages) != len(view.entries):
            return 0
        estimate = view.estimated_tokens + view.overhead_tokens
        if estimate > 2_000 and 0 < usage.input_tokens < estimate * 0.4:
            ctx.warn(
                f"about {estimate} tokens were sent but {ctx.model.id} read only {usage.input_tokens}: "
                "it may be dropping the start of the prompt. Raise its context size or lower context_window.",
                "context_truncated",
            )
            return 0
        return estimate


async def _configure(ctx: TurnContext) -> tuple[ToolSpec, ...]:
    """Return this turn's tool specs, and log the model, prompt and tools if any has changed."""
    plan = ctx.plan
    specs = await plan.specs_for(ctx)
    digest = _digest(plan.model.id, plan.codec.name, plan.system, specs)
    if digest != ctx.state.config_digest:
        ctx.effect.record(e.Configured(plan.model.id, plan.codec.name, plan.system, specs, digest))
    return specs


@functools.lru_cache(maxsize=256)
def _digest(model: str, codec: str, system: str, specs: tuple[ToolSpec, ...]) -> str:
    return hashlib.sha256(ascii((model, codec, system, specs)).encode()).hexdigest()[:16]


def _with_our_ids(message: Message, calls_made: int) -> Message:
    """Nine letters and digits is the one shape of id that every provider accepts."""
    if not message.tool_calls:
        return message
    blocks = []
    for block in message.content:
        if isinstance(block, ToolCall):
            calls_made += 1
            arguments = block.arguments
            if "\\ud" in arguments.lower():  # An escaped lone surrogate would poison every later request.
                with contextlib.suppress(ValueError):
                    arguments = dump_json(parse_object(arguments))
            block = ToolCall(block.name, arguments, f"call{calls_made:05}", block.provider_id or block.id)
        blocks.append(block)
    return Message("assistant", tuple(blocks))
