"""Checking an approver's edit of a call before it is logged. Every frontend's edit comes through here."""

import contextlib
from dataclasses import replace
from typing import Any

from perdure.kernel.core.commands import Answer
from perdure.kernel.core.decide import Job
from perdure.kernel.core.waits import votes
from perdure.kernel.events import ApprovalRequest
from perdure.kernel.interfaces.contexts import Context
from perdure.kernel.interfaces.tool import PreparedCall, Tool
from perdure.kernel.permissions.gate import denial
from perdure.kernel.permissions.judging import judge_prepared
from perdure.kernel.permissions.policies import requirements_of
from perdure.kernel.permissions.session_values import in_session
from perdure.kernel.runtime.effect import Effect
from perdure.kernel.runtime.open_session import OpenSession
from perdure.kernel.runtime.plan import Plan
from perdure.kernel.runtime.tasks import SessionTasks
from perdure.kernel.tools.arguments import as_sent, completed, left_out
from perdure.kernel.tools.prepared import prepare
from perdure.kernel.types.errors import RefusedError, ToolError, describe
from perdure.kernel.types.messages import ToolCall
from perdure.kernel.types.redaction import MASK, check_masks
from perdure.kernel.types.text import dump_json, parse_object, same_json


async def vetted_edit(session: OpenSession, tasks: SessionTasks, answer: Answer) -> Answer:
    """The answer with its edit unmasked, validated and judged, or without it if it changes nothing."""
    while answer.request_id not in session.state.requests:
        await session.journal.catch_up()
        # What has closed it may yet lose a race, and the edit would then be applied unchecked.
        if answer.request_id in session.state.requests or await session.journal.barrier():
            break
    request = session.state.requests.get(answer.request_id)
    try:
        edit = parse_object(answer.arguments)
        if not isinstance(request, ApprovalRequest):
            return answer
        if same_json(edit, request.input):
            return replace(answer, arguments="")
    except ValueError as error:
        raise RefusedError("invalid", f"the edit was refused: {error}") from None
    original, plan = session.state.calls[request.call_id].call, session.host.plan_for(session.state)
    onlooker = Effect(session, tasks, Job("ask", request.id), plan)
    onlooker.closed = True
    tool = await plan.find_tool(Context(onlooker, plan), original.name)
    try:
        if tool is None:
            raise ToolError(f"the agent no longer has the tool {original.name!r}")
        prepared = _prepared(tool, original, request.input, edit)
    except Exception as error:  # A tool's validator may raise anything.
        cause = str(error) if isinstance(error, ValueError) else describe(error)
        raise RefusedError("invalid", f"the edit was refused: {cause}") from None
    with in_session(session.state.created):
        verdicts = [await judge_prepared(gate.policy, prepared) for gate in plan.gates]
        left_behind = await _left_by_todays_rules(plan, tool, original, request)
    for verdict in verdicts:
        if verdict.decision == "deny":
            raise RefusedError("forbidden", f"the edit was refused. {denial(verdict)}")
    meant = completed(edit, request.input, prepared.call.input) if request.fingerprint else edit
    if same_json(meant, request.input):
        return replace(answer, arguments="")
    demanded = requirements_of(*verdicts)
    demanded += votes.without(left_behind, demanded)
    return replace(answer, arguments=prepared.sent, shown=dump_json(plan.redactor(meant)), demanded=demanded)


async def _left_by_todays_rules(
    plan: Plan, tool: Tool, call: ToolCall, request: ApprovalRequest
) -> votes.Requirements:
    """The request's requirements whose rules are gone. Nothing says that an edit escapes them."""
    verdicts = []
    with contextlib.suppress(ToolError):  # The tool has changed, and no longer takes the call.
        if request.requirements:
            unedited = prepare(tool, call)
            verdicts = [await judge_prepared(gate.policy, unedited) for gate in plan.gates]
    return votes.afresh(votes.without(request.requirements, requirements_of(*verdicts)))


def _prepared(tool: Tool, original: ToolCall, shown: dict[str, Any], edit: dict[str, Any]) -> PreparedCall:
    check_masks(edit, shown)
    sent = original.input
    input = _varying_defaults(tool, original, shown) | as_sent(edit, shown, sent)
    if dump_json(input).count(MASK) > dump_json(sent).count(MASK):
        raise ValueError(f"a value that holds {MASK} cannot be put back: write it out in full")
    prepared = prepare(tool, replace(original, arguments=dump_json(input)))
    result = prepared.call.input
    # One with no default in the schema may have one all the same, as in an MCP server.
    missing = [key for key in sent if key in shown and key not in edit and key not in result]
    missing += [".".join(path) for path in left_out(edit, sent, result)]
    if missing:
        raise ValueError(
            f"it replaces all the arguments, and leaves {', '.join(missing)} to the tool's default. "
            "Give each; to be rid of one, give it its default"
        )
    return prepared


def _varying_defaults(tool: Tool, original: ToolCall, shown: dict[str, Any]) -> dict[str, Any]:
    """The defaults that were shown and that would not come out the same again, such as a new id."""
    try:
        again = prepare(tool, original).call.input
    except ToolError:  # The tool has changed, and the edit may be meant to fit it.
        return {}
    return {
        key: shown[key]
        for key in (shown.keys() & again.keys()) - original.input.keys()
        if not same_json(shown[key], again[key]) and MASK not in dump_json(shown[key])
    }
