"""An agent whose tool results, and offline its model's replies too, come from its session's recording.

The agent keeps its own middleware, policy and compactor, and runs in the ordinary loop between two more
layers. Its place in the recording is in the log, so a replay outlives a restart like any session.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from perdure import kernel
from perdure.kernel import events as e
from perdure.kernel.internal import Cancel, RemoteTool, declared, hooks, judge, to_tool
from perdure.server.agents import replay_recording as steps
from perdure.server.agents.remote import ClientTools, PoolTools

_PLACE = "perdure.replay"
_SUMMARY = kernel.Message.assistant("[No summary: this is an offline replay.]")
_variants: WeakKeyDictionary[kernel.Agent[Any], dict[bool, kernel.Agent[Any]]] = WeakKeyDictionary()


class LeftRecording(kernel.AgentError):
    """The run did something for which the recording has no answer. Clients know it by this name."""


def replaying(agent: kernel.Agent[Any], recording: str) -> kernel.Agent[Any]:
    """`agent` as it runs a session that was started from `recording`."""
    live, variants = steps.parse_recording(recording).live, _variants.setdefault(agent, {})
    if live not in variants:
        own = [
            replace(it, policy=_AnyApprover(it.policy)) if isinstance(it, kernel.permission) else it
            for it in agent.middleware
        ]
        layers = [_Player(), *own, _Floor(own)]
        variant = replace(agent, tools=[_StandIn(to_tool(tool)) for tool in agent.tools], middleware=layers)
        variant.policy = agent.policy and _AnyApprover(agent.policy)
        if not live:
            variant.model = _RecordedModel(_SUMMARY, getattr(agent.model, "context_window", None))
            variant.codec = kernel.native_codec()  # Recorded replies have been decoded already.
        variants[live] = variant
    return variants[live]


@dataclass(frozen=True, slots=True)
class _AnyApprover:
    """No real tool runs here, so the eval's one answer stands for a whole quorum."""

    policy: kernel.PermissionPolicy

    async def check(self, call: kernel.ToolCall) -> kernel.Verdict:
        verdict = await judge(self.policy, call)
        others = tuple(replace(each, requirement=None) for each in verdict.others)
        return replace(verdict, others=others, requirement=None)


@dataclass(frozen=True, slots=True)
class _Place:
    """`reply` is the step that answered the open turn, and `next` the first one that has not been played."""

    run: int = 0
    reply: int = 0
    next: int = 0

    @classmethod
    def of(cls, ctx: kernel.Context) -> "_Place":
        return cls(*json.loads(ctx.state.custom.get(_PLACE, "[]")))


class _Player(kernel.Middleware):
    """The outermost layer, so that its place is committed together with each reply."""

    async def before_agent(self, ctx: kernel.TurnContext) -> None:
        recording, place = _recording(ctx), _Place.of(ctx)
        if place.run != ctx.state.runs:
            index = place.next
            for kind in (steps.EndStep, steps.UserStep | steps.SignalStep):
                index += isinstance(recording.step(index), kind)
            _move_on(ctx, place.reply, index)

    async def wrap_model_call(
        self, ctx: kernel.ModelCallContext, next: kernel.NextModelCall
    ) -> kernel.ModelResponse:
        recording, index = _recording(ctx), _Place.of(ctx).next
        step = recording.step(index)
        if isinstance(step, steps.EndStep) and step.end == "aborted":
            ctx.effect.post(Cancel(reason="the recorded run was cancelled here"))
            await asyncio.Future()  # The cancellation ends this wait.
        response = await next()
        if recording.has_results_for(index, response.message):
            _move_on(ctx, index, index + 1)
        else:  # Not raised, so that the reply is logged for the report.
            ctx.record(
                e.ErrorEvent(f"the run left its recording at step {index + 1}", LeftRecording.__name__)
            )
        return response

    async def wrap_tool_call(self, ctx: kernel.ToolContext, next: kernel.NextToolCall) -> kernel.ToolOutput:
        if (call := _recorded_call(ctx)) and call.cut_off:
            return kernel.ToolOutput(call.result, call.status)
        return await next(ctx.replace(tool=_StandIn(ctx.tool)))


@dataclass(frozen=True)
class _Floor(kernel.Middleware):
    """Below the agent's own layers, so that none of them can put a real tool or model back."""

    above: Sequence[kernel.Middleware]

    async def tools(self, ctx: kernel.Context) -> Iterable[kernel.Tool]:
        offered = [tool for offer in hooks(self.above, "tools") for tool in await offer(ctx)]
        return [_StandIn(tool) for tool in (*self._absent_remote_tools(ctx), *offered)]

    def _absent_remote_tools(self, ctx: kernel.Context) -> list[kernel.Tool]:
        """No worker or frontend need be there offline. A real tool of that name comes later, and wins."""
        recording = _recording(ctx)
        sources = [it for it in self.above if isinstance(it, PoolTools | ClientTools)]
        if recording.live or not sources:
            return []
        replies = [step for step in recording.steps if isinstance(step, steps.ModelStep)]
        names = dict.fromkeys(call.tool for reply in replies for call in reply.calls)
        wanted = [name for name in names if any(source.admits(name) for source in sources)]
        return [RemoteTool(kernel.RemoteToolSpec(name), "") for name in wanted]

    async def wrap_tool_call(self, ctx: kernel.ToolContext, next: kernel.NextToolCall) -> kernel.ToolOutput:
        return await next(ctx.replace(tool=_StandIn(ctx.tool)))

    async def wrap_model_call(
        self, ctx: kernel.ModelCallContext, next: kernel.NextModelCall
    ) -> kernel.ModelResponse:
        recording, index = _recording(ctx), _Place.of(ctx).next
        if recording.live:
            return await next()
        match recording.step(index):
            case steps.ModelStep() as step:
                return await next(ctx.replace(model=_RecordedModel(step.message)))
            case steps.EndStep(end="error") as step:
                raise kernel.AgentError(step.error)
        raise LeftRecording(f"the run left its recording, which has no reply at step {index + 1}")


class _StandIn(kernel.Tool):
    """Looks like a tool to the model and the policy, and answers from the recording."""

    retry_safe = True

    def __init__(self, tool: kernel.Tool) -> None:
        self.name, self.description, self.parameters = tool.name, tool.description, tool.parameters
        self._validate = tool.validate
        self.version, self.paths = declared(tool, "version"), declared(tool, "paths")
        self.commands = declared(tool, "commands")

    def validate(self, input: dict[str, Any]) -> dict[str, Any]:
        return self._validate(input)

    async def execute(self, input: dict[str, Any], ctx: kernel.ToolContext) -> kernel.ToolOutput:
        call = _recorded_call(ctx)
        if call is None or call.status == "denied":
            raise kernel.ToolError(
                "This call never ran in the recorded session, so there is no result to replay."
            )
        for question in call.questions:
            with contextlib.suppress(kernel.ToolError):  # What the tool made of a refusal is in its result.
                await ctx.ask(question.prompt, question.options)
        return kernel.ToolOutput(call.result, call.status, call.image_blocks)


@dataclass(frozen=True)
class _RecordedModel:
    reply: kernel.Message
    context_window: int | None = None
    id: str = "recorded"

    async def stream(self, request: kernel.ModelRequest) -> AsyncIterator[kernel.ModelResponse]:
        if self.reply.tool_calls:
            yield kernel.ModelResponse(self.reply, finish_reason="tool_calls")
        else:  # Only a refusal can have been logged with nothing in it.
            yield kernel.ModelResponse(
                self.reply, finish_reason="stop" if self.reply.text.strip() else "refusal"
            )


def _recording(ctx: kernel.Context) -> steps.Recording:
    return steps.parse_recording(ctx.state.created.recording if ctx.state.created else "")


def _recorded_call(ctx: kernel.ToolContext) -> steps.RecordedCall | None:
    step, run = _recording(ctx).step(_Place.of(ctx).reply), ctx.state.run
    if not (isinstance(step, steps.ModelStep) and run and run.turn):
        return None
    return dict(zip(run.turn.call_ids, step.calls, strict=False)).get(ctx.call_id)


def _move_on(ctx: kernel.Context, reply: int, index: int) -> None:
    """Queue what arrived from step `index` on, for the model's next call, and remember the place."""
    recording = _recording(ctx)
    while isinstance(step := recording.step(index), steps.SteerStep | steps.TaskStep):
        if isinstance(step, steps.SteerStep):
            ctx.record(e.Steer(kernel.Message.user(step.steer, *step.blocks), step.mode))
        else:
            ended = e.BackgroundCompleted(step.id, step.task, step.result, step.status)
            ctx.record(e.BackgroundStarted(step.id, step.task), ended)
        index += 1
    ctx.emit(_PLACE, [ctx.state.runs, reply, index])
