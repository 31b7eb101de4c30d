"""The permission gate: a policy's verdicts, enforced."""

from __future__ import annotations

import inspect
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

from perdure.kernel.arguments import as_understood, reset_by
from perdure.kernel.commands import Answer
from perdure.kernel.contexts import Context, ToolContext
from perdure.kernel.decide import Job
from perdure.kernel.effect import Effect
from perdure.kernel.errors import RefusedError, ToolError, describe
from perdure.kernel.events import ApprovalRequest, PermissionDecision
from perdure.kernel.fold import call_digest
from perdure.kernel.messages import ToolCall
from perdure.kernel.middleware import Middleware, NextToolCall
from perdure.kernel.policies import STRICTNESS
from perdure.kernel.redaction import Redactor, default_redactor, restore_masked
from perdure.kernel.strategies import ApprovalHandler, PermissionPolicy, Tool, Verdict
from perdure.kernel.text import dump_json, parse_object, shorten
from perdure.kernel.tools import ToolOutput, validated_call
from perdure.kernel.waits import park_on

if TYPE_CHECKING:
    from perdure.kernel.session import Session

_PREAMBLE_CHARS_MAX = 4_000


@dataclass(frozen=True)
class PermissionGate(Middleware):
    """Middleware that runs a call only if `policy` allows it, or asks and a person approves.

    It fails closed: a policy that raises denies, and so does `ask` when nobody can be asked. The policy
    is checked again after an approval. `deadline_s`, or else the agent's `approval_deadline_s`, denies a
    request that waits longer, and `dry_run` only logs verdicts. `create_agent(policy=...)` adds this gate
    as the innermost layer.
    """

    policy: PermissionPolicy
    handler: ApprovalHandler | None = None
    _: KW_ONLY
    dry_run: bool = False
    deadline_s: float | None = None
    redactor: Redactor = default_redactor

    def __post_init__(self) -> None:
        if not isinstance(self.dry_run, bool):  # Or "false" would turn the gate off.
            raise TypeError(f"dry_run must be True or False, not {self.dry_run!r}")

    async def wrap_tool_call(self, ctx: ToolContext, next: NextToolCall) -> ToolOutput:
        verdict = await _judge_for(ctx.tool, self.policy, ctx.call)
        if verdict.decision == "ask" and not self.dry_run:
            verdict = _after_approvals(ctx, verdict)
        reason = self.redactor(verdict.reason) if verdict.reason else ""
        ctx.effect.record(
            PermissionDecision(ctx.call_id, verdict.decision, verdict.rule, reason, self.dry_run)
        )
        if verdict.decision == "allow" or self.dry_run:
            return await next()
        if verdict.decision == "ask":
            park_on(ctx.effect, self._request(ctx, verdict.rule, reason))
        return ToolOutput(_denial(verdict), "denied")

    def _request(self, ctx: ToolContext, rule: str, reason: str) -> ApprovalRequest:
        said = ctx.state.run.text if ctx.state.run and not ctx.in_background else ""
        deadline_s = ctx.plan.approval_deadline_s if self.deadline_s is None else self.deadline_s
        return ApprovalRequest(
            id="",
            call_id=ctx.call_id,
            tool=ctx.call.name,
            arguments=dump_json(self.redactor(ctx.call.input)),
            digest=call_digest(ctx.call),
            rule=rule,
            reason=reason,
            preamble=shorten(self.redactor(said), _PREAMBLE_CHARS_MAX),
            deadline=None if deadline_s is None else ctx.effect.session.host.now() + deadline_s,
        )


permission = PermissionGate


async def judge(policy: PermissionPolicy, call: ToolCall) -> Verdict:
    """A policy's verdict, or a denial if it fails to give one."""
    try:
        verdict = policy.check(call)
        if not isinstance(verdict, Verdict) and inspect.isawaitable(verdict):
            verdict = await verdict
        if not isinstance(verdict, Verdict):
            raise TypeError(f'check must return a Verdict, such as Verdict("allow"), not {verdict!r}')
        if verdict.decision not in ("allow", "ask", "deny"):
            raise ValueError(f"{verdict.decision!r} is not a decision")
    except Exception as error:
        return Verdict("deny", reason=f"the policy failed: {describe(error)}")
    return verdict


async def _judge_for(tool: Tool, policy: PermissionPolicy, call: ToolCall) -> Verdict:
    """The verdict on what the tool will get, or a stricter rule's on the values as they were sent."""
    understood = as_understood(tool, call)
    verdict = await judge(policy, understood)
    if understood is call or (sent := understood.input | call.input) == understood.input:
        return verdict
    other = await judge(policy, replace(call, arguments=dump_json(sent)))
    return other if other.rule and STRICTNESS[other.decision] > STRICTNESS[verdict.decision] else verdict


async def vetted_edit(session: Session, answer: Answer) -> str:
    """An approver's edited arguments, with masks restored, validated and checked against policy.

    Returns nothing if they are the call's own after all.
    """
    try:
        edited = parse_object(answer.arguments)
        if answer.request_id not in session.state.requests:
            await session.journal.catch_up()
        request = session.state.requests.get(answer.request_id)
        if not isinstance(request, ApprovalRequest):
            return answer.arguments
        if edited == request.input:
            return ""
        original, plan = session.state.calls[request.call_id].call, session.host.plan_for(session.state)
        onlooker = Effect(session, Job("ask", request.id), plan)
        onlooker.closed = True
        tool = await plan.find_tool(Context(onlooker, plan), original.name)
        if tool is None:
            raise ToolError(f"the agent no longer has the tool {original.name!r}")
        restored = restore_masked(edited, request.input, original.input)
        call = validated_call(tool, replace(original, arguments=dump_json(restored)))
        if reset := ", ".join(reset_by(call.input, original.input, as_understood(tool, call).input)):
            raise ValueError(f"it replaces all the arguments, and leaves {reset} to the tool's default")
    except (ValueError, ToolError) as error:
        raise RefusedError("invalid", f"the edit was refused: {error}") from None
    for gate in plan.gates:
        verdict = await _judge_for(tool, gate.policy, call)
        if verdict.decision == "deny":
            raise RefusedError("forbidden", f"the edit was refused. {_denial(verdict)}")
    return call.arguments


def _after_approvals(ctx: ToolContext, verdict: Verdict) -> Verdict:
    digest = call_digest(ctx.call)
    if digest in ctx.state.calls[ctx.call_id].approved:
        return Verdict("allow", verdict.rule, "approved")
    if digest in ctx.state.always_allowed or ctx.call.name in ctx.state.always_allowed:
        return Verdict("allow", verdict.rule, "always allowed in this session")
    return verdict


def _denial(verdict: Verdict) -> str:
    rule = f" (rule {verdict.rule})" if verdict.rule else ""
    return f"Denied by policy{rule}" + (f": {verdict.reason}" if verdict.reason else ".")
