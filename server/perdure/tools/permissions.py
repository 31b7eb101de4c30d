"""What the built-in tools add to an agent's policy."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from perdure.kernel import PermissionPolicy, Tool, ToolCall, ToolContext, ToolError, Verdict, compose_policies
from perdure.kernel.internal import (
    BUILTIN_RULE,
    CommandPiece,
    WatchedCall,
    dump_json,
    judge,
    judge_commands,
    with_defaults,
)

CHANGING_TOOLS = frozenset({"bash", "write_file", "edit_file", "delete_file"})

_ASK = Verdict("ask", BUILTIN_RULE, "it can change things, and no rule allows it")
_VERDICT_TIMEOUT_S = 60

_T = TypeVar("_T")


def with_builtin_defaults(policy: PermissionPolicy | None, tool_names: Iterable[str]) -> PermissionPolicy:
    """Extend `policy` for the built-in tools among `tool_names`.

    Those that change things ask unless a rule names them or the default denies. A `bash` command is
    judged piece by piece, and the strictest verdict wins.
    """
    rules = compose_policies() if policy is None else policy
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

    def closed_to_search(self, reader: Tool, *, denied_only: bool = False) -> Callable[[str], bool]:
        """A test for the files that a rule on `path` keeps from this call, or from `reader`.

        With `denied_only`, a file that a rule merely asks about is not among them.
        """
        any_file, this_call = WatchedCall(ToolCall(reader.name, "{}")), WatchedCall(self._call())
        usual = self._wait(judge(self._policy, any_file))
        self._wait(judge(self._policy, this_call))
        closing = ("deny",) if denied_only else ("deny", "ask")

        async def closed(path: str) -> bool:
            if any_file.was_read:
                reading = ToolCall(reader.name, dump_json(with_defaults({"path": path}, reader.parameters)))
                verdict = await judge(self._policy, reading)
                if verdict.decision in closing and verdict != usual:
                    return True
            objection = await self._objection(path) if this_call.was_read else None
            return bool(objection and objection.rule and objection.decision in closing)

        return lambda path: (any_file.was_read or this_call.was_read) and self._wait(closed(path))

    async def _objection(self, path: str) -> Verdict | None:
        """The verdict on this call with another path, unless it allows or is the one already passed."""
        verdict = await judge(self._policy, self._call(path=path))
        passes = verdict.decision == "allow" or verdict == await judge(self._policy, self._call())
        return None if passes else verdict

    def _call(self, **changes: str) -> ToolCall:
        call = self._ctx.call
        return replace(call, arguments=dump_json(call.input | changes))

    def _wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result(_VERDICT_TIMEOUT_S)
        except TimeoutError:
            raise ToolError(f"The policy gave no verdict in {_VERDICT_TIMEOUT_S} s.") from None


@dataclass(frozen=True, slots=True)
class _BuiltinDefaults:
    policy: PermissionPolicy
    changing: frozenset[str]

    def check(self, call: ToolCall) -> Verdict | Awaitable[Verdict]:
        if call.name not in self.changing:
            return self.policy.check(call)
        if call.name == "bash" and not isinstance(call, CommandPiece):  # The gate has not split it.
            return judge_commands(self, call, ["command"])
        return self._judge(call)

    async def _judge(self, call: ToolCall) -> Verdict:
        verdict = await judge(self.policy, call)
        return _ASK if verdict.decision == "allow" and not verdict.rule else verdict
