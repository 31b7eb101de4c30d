"""The permission gate: a policy's verdicts, enforced on the call that will run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NoReturn

from perdure.kernel.core.limits import WAIT_S_MAX
from perdure.kernel.core.state import Call, Shown
from perdure.kernel.core.waits import votes
from perdure.kernel.core.waits.approval import call_digest
from perdure.kernel.core.waits.offer import next_outcome
from perdure.kernel.core.waits.question import shown_with_question
from perdure.kernel.events import ApprovalRequest, MatchedRule, PermissionDecision
from perdure.kernel.interfaces.handle import Gate
from perdure.kernel.interfaces.middleware import Middleware, NextToolCall
from perdure.kernel.interfaces.strategies import ApprovalHandler, PermissionPolicy, Verdict
from perdure.kernel.interfaces.tool import PreparedCall, ToolContext, ToolOutput, fingerprint, needs_approval
from perdure.kernel.permissions.approvals import (
    Approved,
    as_approved,
    as_seen,
    is_always_allowed,
    why_asked_again,
)
from perdure.kernel.permissions.judging import BUILTIN_RULE, judge_for, judge_prepared
from perdure.kernel.permissions.policies import requirements_of, strictest
from perdure.kernel.tools.functions import Parsed
from perdure.kernel.tools.prepared import revised
from perdure.kernel.types.errors import ToolError
from perdure.kernel.types.messages import ToolCall
from perdure.kernel.types.redaction import Redactor, default_redactor
from perdure.kernel.types.text import dump_json, parse_object, same_json, shorten

_PREAMBLE_CHARS_MAX = 4_000
_APPROVALS_MAX = 5


@dataclass(frozen=True)
class PermissionGate(Middleware):
    """Middleware that runs a call only if `policy` allows it, or asks and a person approves.

    It fails closed: a policy that raises denies, and so does `ask` when nobody can be asked. The policy
    is checked again after an approval, and again if a later layer changes the call. `deadline_s`, or else
    the agent's `approval_deadline_s`, denies a request that waits longer, and `dry_run` only logs verdicts.
    `create_agent(policy=...)` judges once, after all middleware.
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
        if self.deadline_s is not None and math.isnan(self.deadline_s):
            raise ValueError("deadline_s must be a number of seconds, or None, not nan")

    async def wrap_tool_call(self, ctx: ToolContext, next: NextToolCall) -> ToolOutput:
        """Guard the layers below as well, since one of them may do the tool's work itself."""
        if next_outcome(ctx.state.calls[ctx.prepared.call.id], ctx.effect.results_used):
            ctx.effect.passed_gates[id(self)] = self, None  # It has run elsewhere. Another try is judged.
            return await next(ctx)
        ctx = ctx.with_prepared(revised(ctx.prepared, ctx.tool, ctx.call))
        verdict, approved = await judge_prepared(self.policy, ctx.prepared), None
        if verdict.decision == "ask" and not self.dry_run and (approved := _as_approved(ctx, self)):
            if approved.prepared.call != ctx.call:
                verdict = await judge_prepared(self.policy, approved.prepared)
            ctx = ctx.with_prepared(approved.prepared)
        if refusal := await _enforce(ctx, [(self, verdict)], approved.approval if approved else None):
            return refusal
        ctx.effect.passed_gates[id(self)] = self, ctx.prepared
        return await next(ctx)


permission = PermissionGate


class _AlwaysAsk:
    def check(self, call: ToolCall) -> Verdict:
        return Verdict("ask", BUILTIN_RULE, "the tool itself asks for approval")


async def authorise(ctx: ToolContext) -> ToolContext | ToolOutput:
    """The stage between all middleware and the tool. Return the context to run it with, or a refusal."""
    prepared = revised(ctx.prepared, ctx.tool, ctx.call)
    call = ctx.state.calls[prepared.call.id]
    ctx, approval = ctx.with_prepared(prepared), None
    if call.approvals:
        prepared, approval = _as_approved(ctx) or (prepared, None)
    elif (questioned := shown_with_question(call)) and questioned.fingerprint == fingerprint(prepared.tool):
        prepared = as_seen(call, prepared, questioned, ctx.plan.redactor) or prepared
    ctx = ctx.with_prepared(prepared)
    gates = [gate for gate, passed in ctx.effect.passed_gates.values() if not _is_same(passed, prepared)]
    gates += [ctx.plan.last_gate] if ctx.plan.last_gate else []
    if needs_approval(prepared.tool):
        deadlines = [gate.deadline_s for gate in ctx.plan.gates if gate.deadline_s is not None]
        gates.append(
            PermissionGate(_AlwaysAsk(), deadline_s=min(deadlines, default=None), redactor=ctx.plan.redactor)
        )
    verdicts = [(gate, await judge_prepared(gate.policy, prepared)) for gate in gates]
    if refusal := await _enforce(ctx, verdicts, approval):
        return refusal
    # Whatever today's rules say, people were asked about this call, and too few agreed to just this.
    if not votes.are_met(approval.requirements) if approval else any(it.fingerprint for it in call.approvals):
        await _ask(ctx, next(iter(_gates(ctx)), None), [], approval)
    return ctx


async def check_reparsed(ctx: ToolContext, given: dict[str, Any], reparsed: Parsed) -> ToolOutput | None:
    """Refuse what a wrapped function has made of arguments that were judged before it could parse them."""
    judged, parsed = ctx.prepared.call.input, parse_object(reparsed.arguments)
    offered = judged.keys() | ctx.tool.parameters.get("properties", {}).keys()
    passed_on = [key for key in parsed if key in offered and same_json(given.get(key), judged.get(key))]
    changes = {key: parsed[key] for key in passed_on if key not in judged or parsed[key] != judged[key]}
    call = replace(ctx.prepared.call, arguments=dump_json(judged | changes))
    for gate in _gates(ctx) if changes else ():
        verdict = await judge_for(ctx.tool, gate.policy, call)
        if verdict.decision == "deny":
            _record(ctx, gate, verdict)
            return ToolOutput(denial(verdict), "denied")
        was_approved = ctx.state.calls[ctx.prepared.call.id].approvals
        visible = [key for key in reparsed.differences_from(judged) if key in changes]
        needs_a_person = verdict.decision == "ask" and not is_always_allowed(ctx.state, ctx.prepared)
        is_short = not _is_met(verdict, was_approved[-1] if was_approved else None)
        if (was_approved and visible) or (needs_a_person and not was_approved) or is_short:
            return ToolOutput(
                f"Denied: nobody has approved what {call.name} makes of {', '.join(visible or changes)}. "
                "A tool that wraps another must pass its input to that tool's validate.",
                "denied",
            )
    return None


def denial(verdict: Verdict) -> str:
    rule = f" (rule {verdict.rule})" if verdict.rule else ""
    return f"Denied by policy{rule}" + (f": {verdict.reason}" if verdict.reason else ".")


async def _enforce(
    ctx: ToolContext, verdicts: Sequence[tuple[Gate, Verdict]], approval: Shown | None
) -> ToolOutput | None:
    """Log the verdicts. Return a refusal if one denies, and park if one asks."""
    asking = []
    for gate, verdict in verdicts:
        if verdict.decision == "ask" and not gate.dry_run:
            if approval and _is_met(verdict, approval):
                verdict = Verdict("allow", verdict.rule, "approved")
            elif _is_met(verdict, None) and is_always_allowed(ctx.state, ctx.prepared):
                verdict = Verdict("allow", verdict.rule, "always allowed in this session")
            else:
                asking.append((gate, verdict))
        _record(ctx, gate, verdict)
        if verdict.decision == "deny" and not gate.dry_run:
            return ToolOutput(denial(verdict), "denied")
    if asking:
        await _ask(ctx, asking[0][0], asking, approval)
    return None


def _is_met(verdict: Verdict, approval: Shown | None) -> bool:
    """Whether the call has the approvers and the quorum that a verdict names, if it names any."""
    demanded = requirements_of(verdict)
    return votes.are_met(votes.standing(demanded, approval) if approval else demanded)


def _requirements(verdict: Verdict, call: Call, approval: Shown | None) -> votes.Requirements:
    """Who must approve. Votes stand only if their `approval` covers the call as it now is."""
    demanded = requirements_of(verdict)
    if approval:
        return votes.standing(demanded, approval)
    owed = [it for last in call.approvals[-1:] for it in last.requirements if not votes.are_met([it])]
    return (*demanded, *votes.afresh(votes.without(owed, demanded)))


async def _ask(
    ctx: ToolContext, gate: Gate | None, asking: Sequence[tuple[Gate, Verdict]], approval: Shown | None
) -> NoReturn:
    # One approval satisfies every gate, so the approver is shown the rules of all.
    verdicts = [verdict for _, verdict in asking]
    for other in _gates(ctx):
        if all(other is not each for each, _ in asking):
            verdicts.append(await judge_prepared(other.policy, ctx.prepared))
    verdict = strictest([each for each in verdicts if each.decision == "ask"] or [Verdict("ask")])
    call = ctx.state.calls[ctx.call_id]
    if len(call.closed("approval")) >= _APPROVALS_MAX:
        raise ToolError(
            f"This call was approved {_APPROVALS_MAX} times, and had changed each time, so it did not run. "
            "Approvers must agree on an edit, and middleware must change a call the same way on every pass."
        )
    redact = gate.redactor if gate else ctx.plan.redactor
    deadline_s = ctx.plan.approval_deadline_s if gate is None or gate.deadline_s is None else gate.deadline_s
    said = ctx.state.run.text if ctx.state.run and not ctx.in_background else ""
    rules = [MatchedRule(each.rule, redact(each.reason)) for each in (verdict, *verdict.others)]
    second_person = ctx.effect.needs_second_person()
    request = ApprovalRequest(
        id=ctx.effect.new_request_id(),
        call_id=ctx.call_id,
        tool=ctx.call.name,
        arguments=dump_json(redact(ctx.call.input)),
        digest=call_digest(ctx.call),
        rule=rules[0].id,
        reason=rules[0].reason,
        preamble=shorten(redact(said), _PREAMBLE_CHARS_MAX),
        deadline=None if deadline_s is None or deadline_s > WAIT_S_MAX else ctx.effect.now() + deadline_s,
        second_person=second_person,
        fingerprint=fingerprint(ctx.tool),
        rules=tuple(rule for rule in rules if rule.id or rule.reason),
        note=why_asked_again(ctx.state, call, ctx.prepared, approval),
        requirements=_requirements(verdict, call, approval),
        started_by=votes.starter_of(ctx.state, ctx.call_id) if second_person else "",
    )
    ctx.effect.park(request)


def _record(ctx: ToolContext, gate: Gate, verdict: Verdict) -> None:
    reason = gate.redactor(verdict.reason) if verdict.reason else ""
    ctx.effect.record(PermissionDecision(ctx.call_id, verdict.decision, verdict.rule, reason, gate.dry_run))


def _as_approved(ctx: ToolContext, layer: Gate | None = None) -> Approved | None:
    """Only the latest approval says what may run. A layer is also passed by one given at that layer."""
    call, gates = ctx.state.calls[ctx.call_id], filter(None, [layer, *_gates(ctx)])
    redactors = [*(gate.redactor for gate in gates), ctx.plan.redactor]
    return as_approved(call, call.approvals if layer else call.approvals[-1:], ctx.prepared, redactors)


def _gates(ctx: ToolContext) -> list[Gate]:
    """The agent's gates, and any that this call has passed inside another layer."""
    gates = [*(gate for gate, _ in ctx.effect.passed_gates.values()), *ctx.plan.gates]
    return list({id(gate): gate for gate in gates if not gate.dry_run}.values())


def _is_same(one: PreparedCall | None, other: PreparedCall) -> bool:
    return (
        one is not None
        and one.call == other.call
        and (one.tool is other.tool or fingerprint(one.tool) == fingerprint(other.tool))
    )
