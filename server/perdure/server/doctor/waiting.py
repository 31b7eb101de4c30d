"""The check of what a config would do to the sessions that wait: which it would ask again, or break."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal, TypeAlias

from perdure.kernel import ApprovalRequest, InputRequest, RefusedError, State, Tool, internal
from perdure.machine import SetupError
from perdure.server.agents import Agents
from perdure.server.agents.remote import ClientTools, PoolTools
from perdure.server.config import Config
from perdure.server.doctor.findings import Finding, counted
from perdure.storage import Database, PostgresCheckpointer, StorageError
from perdure.storage.queries.inspection import open_sessions
from perdure.tools import McpTools

_Outcome: TypeAlias = tuple[Literal["warning", "fault", "skipped"], str]
_MCP_WAIT_S = 30.0


async def examine_waiting(database: Database, config: Config, data_dir: Path) -> AsyncIterator[Finding]:
    """Yield a finding for each thing that would change for a session with work open. No tool is run."""
    count, affected = 0, False
    async with contextlib.AsyncExitStack() as stack:
        agents: Agents | None = None
        async for tenant, session in open_sessions(database):
            try:
                agents = agents or await stack.enter_async_context(
                    contextlib.aclosing(await Agents.load(config, data_dir))
                )
            except SetupError:
                yield Finding("waiting", "skipped", "The agents must load first.")
                return
            if not count:
                await agents.pools.refresh(database)
            count += 1
            async for status, words in _outcomes(agents, database, tenant, session):
                affected = True
                yield Finding("waiting", status, f"{tenant}/{session} {words}")
    if not affected:
        words = f"This config would not ask again or break any of {counted(count, 'open session')}."
        yield Finding("waiting", "ok", words)


async def _outcomes(agents: Agents, database: Database, tenant: str, session: str) -> AsyncIterator[_Outcome]:
    try:
        state, _ = await internal.load_state(PostgresCheckpointer(database, tenant), session)
    except StorageError:
        raise
    except Exception as error:
        yield "skipped", f"cannot be read: {internal.describe(error)}"
        return
    try:
        plan = agents.agent_for(state).plan(durable=True)
    except RefusedError as refusal:
        if state.agent in agents.names:
            yield "fault", f"would break: {refusal}"
        else:  # Replicas need not all host the same agents.
            yield "warning", f"would be stuck, unless another replica can run it: {refusal}"
        return
    for call in state.calls.values():
        is_answered = call.wait and (call.result or internal.denial_of(call) or internal.settlement_of(call))
        if call.wait and not is_answered and (outcome := await _outcome(plan, tenant, state, call)):
            yield outcome


async def _outcome(plan: internal.Plan, tenant: str, state: State, call: internal.Call) -> _Outcome | None:
    name, remedy = call.call.name, "Settle the call first."
    if (tool := await _find_tool(plan, tenant, state, name)) is None:
        if any(map(_adds_unknown_tools, plan.middleware)):
            return "skipped", f"waits on {name}, which only a run can tell whether its middleware offers."
        return "fault", f"would break: it waits on {name}, and there is no such tool. {remedy}"
    try:
        prepared = internal.prepare(tool, call.call)
    except Exception as error:
        return "fault", f"would break: {internal.describe(error).rstrip('.')}. {remedy}"
    with internal.in_session(state.created):
        verdicts = [await internal.judge_prepared(gate.policy, prepared) for gate in plan.gates]
    if denied := next((verdict for verdict in verdicts if verdict.decision == "deny"), None):
        why = internal.denial(denied).rstrip(".")
        return "warning", f"would have its call of {name} denied. {why}. {remedy}"
    if call.steps and not internal.may_rerun(tool):
        return "fault", f"would break: its call has taken steps, and {name} is no longer resumable. {remedy}"
    versions, pending = ("", internal.fingerprint(tool)), state.requests.get(call.waits_for)
    approval = pending if isinstance(pending, ApprovalRequest) else next(reversed(call.approvals), None)
    if approval and approval.fingerprint not in versions:
        return "warning", f"would be asked again, because {name} has changed. {remedy}"
    asks = any(verdict.decision == "ask" for verdict in verdicts)
    if asks and not internal.is_always_allowed(state, prepared) and not approval:
        return "warning", f"would be asked to approve its call of {name}, which has begun. {remedy}"
    if call.versions.difference(versions) and (call.steps or getattr(tool, "resumable", False)):
        change = f"because {name} has changed since its call began"
        return "warning", f"would wait for a person at each new step that is not retry-safe, {change}."
    asked = call.wait.payload if call.wait else None
    if isinstance(asked, InputRequest) and asked.fingerprint not in versions:
        return "warning", f"may be asked again, because {name} has changed since its question. {remedy}"
    return None


async def _find_tool(plan: internal.Plan, tenant: str, state: State, name: str) -> Tool | None:
    if name in plan.tools:
        return plan.tools[name]
    tools: list[Tool] = []
    for layer in plan.middleware:
        if isinstance(layer, McpTools):
            tools += await layer.known_tools(_MCP_WAIT_S)
        elif isinstance(layer, PoolTools):
            tools += layer.listed_for(tenant)
        elif isinstance(layer, ClientTools):
            tools += layer.declared_in(state)
    return {tool.name: tool for tool in tools}.get(name)  # As in a run, a later layer's wins a name.


def _adds_unknown_tools(layer: object) -> bool:
    return not getattr(getattr(layer, "tools", None), "__module__", "perdure.").startswith("perdure.")
