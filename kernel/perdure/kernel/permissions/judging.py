"""Getting a policy's verdict on a call, and on each piece of a shell command in it."""

import inspect
from collections.abc import Iterable
from dataclasses import replace

from perdure.kernel.interfaces.strategies import PermissionPolicy, Verdict
from perdure.kernel.interfaces.tool import PreparedCall, Tool, declared
from perdure.kernel.permissions.approvers import read_requirement
from perdure.kernel.permissions.policies import requirements_of, strictest
from perdure.kernel.permissions.shell_syntax import read_command
from perdure.kernel.tools.arguments import before_validators
from perdure.kernel.types.errors import describe
from perdure.kernel.types.messages import ToolCall
from perdure.kernel.types.text import dump_json

BUILTIN_RULE = "builtin"
"""The rule of a verdict that perdure gives by itself."""

_ASK_UNCLEAR = Verdict("ask", BUILTIN_RULE, "what this command would run cannot be told from its text")


class WatchedCall(ToolCall):
    """A verdict that was given without reading the arguments holds for all arguments."""

    was_read = False

    def __init__(self, call: ToolCall) -> None:
        super().__init__(call.name, call.arguments, call.id)
        object.__setattr__(self, "was_read", False)

    def __getattribute__(self, name: str) -> object:
        if name == "arguments":
            object.__setattr__(self, "was_read", True)
        return super().__getattribute__(name)


class CommandPiece(WatchedCall):
    """A call with one piece of its command in place of the whole."""


class _HiddenPiece(CommandPiece):
    """Stands for whatever the command in the argument `unreadable` may run that its text does not show."""

    unreadable = ""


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
        if demand := verdict.requirement:  # A policy of the user's own may have made it.
            checked = read_requirement(demand.approvers or None, demand.quorum, demand.escalate)
            verdict = replace(verdict, requirement=checked)
    except Exception as error:
        return Verdict("deny", reason=f"the policy failed: {describe(error)}")
    return verdict


async def judge_prepared(policy: PermissionPolicy, prepared: PreparedCall) -> Verdict:
    """The verdict on what the tool will get, or a stricter rule's on what its validators were given."""
    tool, call, parsed, stricter = prepared.tool, prepared.call, prepared.parsed, []
    if parsed and parsed.arguments == call.arguments != prepared.sent:
        input, paths = call.input, declared(tool, "paths")
        earlier = before_validators(input, {key: it for key, it in parsed.sent.items() if key not in paths})
        if earlier != input:
            verdict = await judge_for(tool, policy, replace(call, arguments=dump_json(earlier)))
            stricter = [verdict] if verdict.decision != "allow" and _is_by_a_rule(verdict) else []
    return strictest([await judge_for(tool, policy, call), *stricter])


async def judge_for(tool: Tool, policy: PermissionPolicy, call: ToolCall) -> Verdict:
    """The verdict on a prepared call of `tool`, whose declared commands are judged piece by piece."""
    names = declared(tool, "commands")
    return await (judge_commands(policy, call, names) if names else judge(policy, call))


async def judge_commands(policy: PermissionPolicy, call: ToolCall, names: Iterable[str]) -> Verdict:
    """The strictest verdict on any piece of the shell commands that the arguments `names` hold."""
    input, verdicts = call.input, []
    for name in names:
        value = input.get(name)
        for command in value if isinstance(value, list) else [value]:
            if isinstance(command, str):
                verdicts += await _judge_pieces(policy, call, name, command)
            elif command is not None:
                return Verdict("deny", BUILTIN_RULE, f"{name} must be a command, as text")
    return strictest(verdicts) if verdicts else await judge(policy, call)


async def _judge_pieces(policy: PermissionPolicy, call: ToolCall, name: str, command: str) -> list[Verdict]:
    input = call.input

    def running(piece: str) -> CommandPiece:
        value = [piece] if isinstance(input[name], list) else piece
        return CommandPiece(ToolCall(call.name, dump_json(input | {name: value}), call.id))

    reading = read_command(command)
    pieces = dict.fromkeys(reading.pieces or [command])
    verdicts = [await judge(policy, running(piece)) for piece in pieces]
    for alias in dict.fromkeys([command, *reading.aliases]):
        verdict = await judge(policy, running(alias)) if alias not in pieces else None
        if verdict and verdict.decision != "allow" and _is_by_a_rule(verdict):
            verdicts.append(verdict)
    if reading.unclear:
        # It takes a rule that allows any command. Where one may be hidden, no rule may tell them apart.
        verdict = await judge(policy, any_command := running(""))
        doubtful = verdict.rule == BUILTIN_RULE or (reading.opaque and any_command.was_read)
        if doubtful and verdict.decision != "deny":
            verdicts.append(_ASK_UNCLEAR)
        if verdict.rule != BUILTIN_RULE:
            verdicts.append(verdict)
    if reading.opaque:
        object.__setattr__(hidden := _HiddenPiece(running("")), "unreadable", name)
        if requirements_of(verdict := await judge(policy, hidden)):
            verdicts.append(verdict)
    return sorted(verdicts, key=lambda verdict: verdict.rule == BUILTIN_RULE)


def _is_by_a_rule(verdict: Verdict) -> bool:
    return any(each.requirement or each.rule not in ("", BUILTIN_RULE) for each in (verdict, *verdict.others))
