"""What the built-in tools add to an agent's policy."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from perdure.kernel import PermissionPolicy, Tool, ToolCall, ToolContext, ToolError, Verdict, compose_policies
from perdure.kernel.arguments import as_understood
from perdure.kernel.gate import judge
from perdure.kernel.policies import STRICTNESS
from perdure.kernel.shell_syntax import read_command
from perdure.kernel.text import dump_json

CHANGING_TOOLS = frozenset({"bash", "write_file", "edit_file", "delete_file"})

_ASK = Verdict("ask", "builtin", "it can change things, and no rule allows it")
_ASK_UNCLEAR = Verdict("ask", "builtin", "what this command would run cannot be told from its text")
_VERDICT_TIMEOUT_S = 60

_T = TypeVar("_T")


def with_builtin_defaults(policy: PermissionPolicy | None, tool_names: Iterable[str]) -> PermissionPolicy:
    """Extend `policy` for the built-in tools among `tool_names`.

    Those that change things ask unless a rule names them or the default denies. A `bash` command is
    judged piece by piece, and the strictest verdict wins.
    """
    rules = _NoRules() if policy is None else policy
    return _BuiltinDefaults(rules, CHANGING_TOOLS.intersection(tool_names))


class PathRules:
    """What the policy says of files that a call reaches without naming them. Its methods are for a thread."""

    def __init__(self, ctx: ToolContext) -> None:
        self._ctx, self._loop = ctx, asyncio.get_running_loop()
        self._policy = compose_policies(*(gate.policy for gate in ctx.plan.gates))

    def check_link(self, path: str, target: str) -> None:
        """Refuse to reach by a link what would not be allowed under its own name."""
        if target != path and self._wait(self._objection(target)):
            raise ToolError(f"{path} leads by a link to {target}, which has other rules. Use that path.")

    def closed_to_search(self, reader: Tool) -> Callable[[str], bool]:
        """A test for the files that a rule on `path` keeps from this call, or from `reader`."""
        any_file, this_call = _WatchedCall(ToolCall(reader.name, "{}")), _WatchedCall(self._call())
        usual = self._wait(judge(self._policy, any_file))
        self._wait(judge(self._policy, this_call))

        async def closed(path: str) -> bool:
            if any_file.was_read:
                reading = as_understood(reader, ToolCall(reader.name, dump_json({"path": path})))
                verdict = await judge(self._policy, reading)
                if verdict.decision != "allow" and verdict != usual:
                    return True
            objection = await self._objection(path) if this_call.was_read else None
            return bool(objection and objection.rule)

        return lambda path: (any_file.was_read or this_call.was_read) and self._wait(closed(path))

    async def _objection(self, path: str) -> Verdict | None:
        """The verdict on this call with another path, unless it allows or is the one already passed."""
        verdict = await judge(self._policy, self._call(path=path))
        passes = verdict.decision == "allow" or verdict == await judge(self._policy, self._call())
        return None if passes else verdict

    def _call(self, **changes: str) -> ToolCall:
        call = self._ctx.call
        return as_understood(self._ctx.tool, replace(call, arguments=dump_json(call.input | changes)))

    def _wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result(_VERDICT_TIMEOUT_S)
        except TimeoutError:
            raise ToolError(f"The policy gave no verdict in {_VERDICT_TIMEOUT_S} s.") from None


class _WatchedCall(ToolCall):
    """A verdict that was given without reading the arguments holds for all arguments."""

    was_read = False

    def __init__(self, call: ToolCall) -> None:
        super().__init__(call.name, call.arguments, call.id)
        object.__setattr__(self, "was_read", False)

    def __getattribute__(self, name: str) -> object:
        if name == "arguments":
            object.__setattr__(self, "was_read", True)
        return super().__getattribute__(name)


class _NoRules:
    def check(self, call: ToolCall) -> Verdict:
        return Verdict("allow")


@dataclass(frozen=True, slots=True)
class _BuiltinDefaults:
    policy: PermissionPolicy
    changing: frozenset[str]

    def check(self, call: ToolCall) -> Verdict | Awaitable[Verdict]:
        if call.name not in self.changing:
            return self.policy.check(call)
        return self._judge_command(call) if call.name == "bash" else self._judge(call)

    async def _judge(self, call: ToolCall) -> Verdict:
        verdict = await judge(self.policy, call)
        return _ASK if verdict.decision == "allow" and not verdict.rule else verdict

    async def _judge_command(self, call: ToolCall) -> Verdict:
        input = call.input

        def running(command: str) -> ToolCall:
            return replace(call, arguments=dump_json(input | {"command": command}))

        reading = read_command(input["command"])
        pieces = dict.fromkeys(reading.pieces or [input["command"]])
        verdicts = [await self._judge(running(piece)) for piece in pieces]
        for alias in dict.fromkeys([input["command"], *reading.aliases]):
            verdict = await judge(self.policy, running(alias))
            if verdict.rule and verdict.decision != "allow":
                verdicts.append(verdict)
        if reading.unclear:
            # It takes a rule that allows any command. Where one may be hidden, no rule may tell them apart.
            any_command = _WatchedCall(running(""))
            verdict = await self._judge(any_command)
            doubtful = verdict is _ASK or (reading.opaque and any_command.was_read)
            verdicts.append(_ASK_UNCLEAR if doubtful and verdict.decision != "deny" else verdict)
        return max(
            verdicts, key=lambda verdict: (STRICTNESS[verdict.decision], verdict.rule not in ("", "builtin"))
        )
