"""The first half of a turn: hooks, the request, the middleware onion, and the reply."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from perdure.kernel import events as e
from perdure.kernel.codecs.lenient import CUT_OFF
from perdure.kernel.codecs.replies import problem_with
from perdure.kernel.core.waits.budget import capped_by_cost_alone
from perdure.kernel.interfaces.contexts import ModelCallContext, TurnContext
from perdure.kernel.interfaces.middleware import bad_return, compose, run_lifecycle
from perdure.kernel.interfaces.provider_cache import provider_cache
from perdure.kernel.interfaces.strategies import read_stream
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.runtime.partial import NO_REPLY, PartialReply
from perdure.kernel.runtime.plan import Plan
from perdure.kernel.runtime.prompt_log import configure, log_changes
from perdure.kernel.types import errors
from perdure.kernel.types.documents import is_pdf
from perdure.kernel.types.messages import NO_USAGE, Message, ToolCall, Usage, countable, numbered_call_id
from perdure.kernel.types.model import ModelRequest, ModelResponse, ToolSpec
from perdure.kernel.types.text import clean_text, dump_json, parse_object
from perdure.kernel.window.history_repairs import NO_REPAIRS, Repairs, keep_repairs_on_trial, repair_history

_ATTEMPTS_MAX = 50  # In one turn, across retries and restarts.
_NO_REQUEST = ModelRequest(())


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
        attempts.end(error=errors.describe(error))
        run = effect.session.state.run
        if isinstance(error, errors.CodecError) and run and run.repairs < effect.plan.max_repairs:
            effect.record(
                e.Repair(errors.describe(error), clean_text(effect.plan.codec.repair_prompt(error)))
            )
        else:
            effect.session.error = error
            status = error.status if isinstance(error, errors.ProviderError) else None
            effect.record(e.ErrorEvent(errors.describe(error), type(error).__name__, status))
    finally:
        attempts.drop_partial()


async def _take_turn(effect: Effect, attempts: "_Attempts") -> None:
    session, plan = effect.session, effect.plan
    ctx = TurnContext(effect, plan)
    if prepare := getattr(plan.model, "prepare", None):
        await prepare()
    specs = await configure(ctx, plan)
    if attempts.logged == 0:  # Otherwise the hooks' work is in the log, and the request must not change.
        seq = session.state.seq
        if ctx.turn == 1:
            await run_lifecycle(plan.middleware, "before_agent", ctx)
        for hook in plan.before_model:
            await hook(ctx)
        if session.state.seq != seq:
            specs = await configure(ctx, plan)
    try:
        response = await attempts.ask(ctx, specs)
    except (errors.ProviderError, errors.ContextOverflowError) as refusal:

        async def ask_again() -> ModelResponse:
            return await attempts.ask(ctx, await configure(ctx, plan))

        response = await repair_history(ctx, refusal, ask_again)
    if not (problem := _incomplete(response, plan)):
        return _record_reply(effect, response.message)
    if plan.output.schema is not None and response.finish_reason == "length":
        raise errors.CodecError(f"{CUT_OFF}; write a shorter answer", response.message.text)
    effect.record(e.MessageEvent(response.message, interrupted=True))
    raise errors.IncompleteAnswerError(problem)


def _incomplete(response: ModelResponse, plan: Plan) -> str:
    """Why a reply that makes no call is not a whole answer, or nothing if it is one."""
    if response.finish_reason not in ("length", "refusal") or response.message.tool_calls:
        return ""
    model = response.model or plan.model.id
    if response.finish_reason == "refusal":
        return f"{model} refused to answer, or its provider's filter stopped the answer"
    if getattr(plan.codec, "delimits_answers", False):
        return ""
    return (
        f"the answer of {model} was cut off at the limit on its length. "
        "Tell it to continue, or raise max_output_tokens"
    )


def _record_reply(effect: Effect, reply: Message) -> None:
    message = _with_our_ids(reply, effect.session.state.calls_made)
    if not (calls := message.tool_calls):
        message = effect.plan.output.checked(message)
    effect.record(e.MessageEvent(message), *[e.ToolUse(call.id, call.name, call.arguments) for call in calls])
    for call in calls:
        if problem := problem_with(call):
            effect.record(e.ToolResult(call.id, call.name, f"This call did not run: {problem}.", "failed"))


class _Attempts:
    """The innermost layer: each entry is one logged attempt at the provider."""

    def __init__(self, effect: Effect) -> None:
        self._effect = effect
        self._open = False
        self._request = _NO_REQUEST  # As the outermost layer got it.
        self._repairs = NO_REPAIRS

    @property
    def logged(self) -> int:
        run = self._effect.state.run
        return run.turn.attempts if run and run.turn else 0

    async def ask(self, ctx: TurnContext, specs: tuple[ToolSpec, ...]) -> ModelResponse:
        """Send the conversation through the onion."""
        plan = self._effect.plan
        await self.start()
        self._repairs = Repairs.of(ctx)
        messages = self._repairs.messages_of(ctx.state.view)
        run = ctx.state.run
        opens_run = run is not None and run.turns == run.repairs + 1
        self._request = ModelRequest(
            messages, plan.system, specs, output_schema=plan.output.schema, opens_run=opens_run
        )
        onion = compose(plan.model_wrappers, self.call)
        try:
            response = await onion(ModelCallContext(ctx.effect, plan, self._request, self.show, plan.model))
        except Exception as error:
            self.end(error=errors.describe(error))
            if isinstance(error, errors.CodecError):  # The request was accepted.
                keep_repairs_on_trial(ctx)
            raise
        if not isinstance(response, ModelResponse):
            raise bad_return("wrap_model_call", response)
        if self._open:  # A layer answered in the model's place.
            self.end(countable(response.usage), response.finish_reason)
        keep_repairs_on_trial(ctx, response.model)
        return response

    async def start(self) -> None:
        if self.logged >= _ATTEMPTS_MAX:
            raise errors.ProviderError(f"gave up after {_ATTEMPTS_MAX} attempts at one model call")
        self._effect.announce(e.ModelCallStart(self.logged + 1))
        self._open = True
        partial = PartialReply(self._effect.state.seq)
        await self._effect.begin()
        self._effect.session.partial = partial

    async def call(self, ctx: ModelCallContext) -> ModelResponse:
        if not self._open:
            await self.start()
        if log_changes(ctx, self._request):
            await ctx.commit()
        codec = ctx.plan.codec
        visible: Callable[[str], str] | None = None  # Many replies have no text.

        def sink(delta: e.Delta) -> None:
            nonlocal visible
            if not isinstance(delta, e.TextDelta):
                return ctx.sink(delta)
            if visible is None:
                visible = codec.text_filter(ctx.request)
            if text := visible(delta.text):
                ctx.sink(delta if text is delta.text else e.TextDelta(text))

        usage = NO_USAGE
        provider_cache.set(self._effect.session.provider_cache)
        try:
            response = await read_stream(ctx.model, self._repairs.arranged(codec.encode(ctx.request)), sink)
            usage = countable(response.usage)
            message = codec.decode(response, ctx.request)
        except Exception as error:
            broke_off = usage is NO_USAGE and any(self._effect.session.partial.lengths.values())
            self.end(usage, "broken" if broke_off else "", error=errors.describe(error))
            raise
        finally:
            provider_cache.set(None)
        model = response.model or ctx.model.id
        estimate = self._estimate(ctx, usage)
        self.end(
            usage, response.finish_reason, "" if model == ctx.plan.model.id else model, estimate=estimate
        )
        if response.warning:
            ctx.warn(response.warning, "odd_reply")
        if (
            usage.cost_usd is None
            and ctx.turn == 1
            and capped_by_cost_alone(ctx.state, self._effect.plan.limits)
        ):
            ctx.warn(
                f"max_cost_usd does not count calls of {model}, whose price is unknown. Set max_tokens too.",
                "cost_unknown",
            )
        return response if message is response.message else replace(response, message=message)

    def show(self, delta: e.Delta) -> None:
        session = self._effect.session
        if session.partial.call_seq and not self._effect.closed:
            session.host.show_delta(session.partial.add(type(delta), clean_text(delta.text)))

    def end(
        self, usage: Usage = NO_USAGE, finish: str = "", model: str = "", error: str = "", estimate: int = 0
    ) -> None:
        if self._open and not self._effect.closed:
            self._open = False
            self._effect.record(e.ModelCallEnd(usage, finish, model, error, estimate))
            if error:  # Otherwise a layer that has held text back may yet send it.
                self.drop_partial()

    def drop_partial(self) -> None:
        if not self._effect.closed:
            self._effect.session.partial = NO_REPLY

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
        if ctx.state.documents_received and any(is_pdf(b) for m in view.messages for b in m.content):
            return 0  # The model may have been sent pages, or only a note. Neither says how it counts text.
        estimate = view.estimated_tokens + view.overhead_tokens
        if estimate > 2_000 and 0 < usage.input_tokens < estimate * 0.4:
            ctx.warn(
                f"about {estimate} tokens were sent but {ctx.model.id} read only {usage.input_tokens}: "
                "it may be dropping the start of the prompt. Raise its context size or lower context_window.",
                "context_truncated",
            )
            return 0
        return estimate


def _with_our_ids(message: Message, calls_made: int) -> Message:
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
            id = numbered_call_id(calls_made)
            block = ToolCall(block.name, arguments, id, block.provider_id or block.id, block.provider)
        blocks.append(block)
    return Message("assistant", tuple(blocks))
