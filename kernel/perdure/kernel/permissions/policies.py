"""The policy language: which calls run, which need a person, and which never run."""

import inspect
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any

from perdure.kernel.events import Permission
from perdure.kernel.interfaces.strategies import PermissionPolicy, Verdict
from perdure.kernel.permissions.approvers import read_requirement
from perdure.kernel.permissions.conditions import Condition, compile_condition, compile_globs
from perdure.kernel.types.messages import ToolCall
from perdure.kernel.types.requirements import Escalation, Requirement

STRICTNESS = {"allow": 0, "ask": 1, "deny": 2}
_TOOL_NAMES_CACHED = 1024
_MISSING = object()
_KINDS = {type(None): "null", bool: "true or false", str: "text", dict: "an object"}


@dataclass(frozen=True, slots=True)
class Rule:
    """Gives `decision` to calls of the tools that the glob or globs in `tool` name.

    `when` maps dot paths into the input (`items.0.price`) to conditions, all of which must hold:
    `regex` (searched for), `glob` (whose `*` also crosses `/`), `starts_with`, `contains` (in text or
    a list), `equals`, `in`, `gt`, `gte`, `lt`, `lte`, and `not` around another condition. `same_as` and
    `among` compare with the session's own values, such as `user.id` or the list `context.orders`.

    A missing field matches nothing. A value that cannot be compared, and null under `not`, match a rule
    that denies or asks, and never one that allows. On a list, deny and ask need any item and allow needs all.

    `where` is a further test of the whole call. If it raises, the call is denied.

    A rule that asks can demand `quorum` different people from the groups in `approvers`. Each step of
    `escalate`, an `Escalation` or a dict like one, adds groups once the request has waited so long.
    """

    tool: str | Sequence[str]
    decision: Permission
    when: Mapping[str, Mapping[str, Any]] | None = None
    where: Callable[[ToolCall], object] | None = None
    id: str = ""
    reason: str = ""
    approvers: str | Sequence[str] | None = None
    quorum: int = 1
    escalate: Sequence[Escalation | Mapping[str, Any]] = ()


class RulePolicy:
    """A policy made of rules. `policy` and `strict_policy` build one."""

    def __init__(self, rules: Iterable[Rule | Mapping[str, Any]], default: Permission) -> None:
        _require_decision(default, "default")
        self._default = Verdict(default, reason="no rule allows this call" if default == "deny" else "")
        self._rules = sorted(_compile_rules(rules), key=lambda rule: -STRICTNESS[rule.verdict.decision])
        self._rules_for = lru_cache(_TOOL_NAMES_CACHED)(self._find_rules)

    def check(self, call: ToolCall) -> Verdict:
        """Return the verdict of the strictest rules that match, or the default, whose `rule` is empty."""
        verdicts, doubts, input = [], [], None
        # Every rule is tried, so that a broken one denies wherever it stands in the list.
        for rule in self._rules_for(call.name):
            try:
                if rule.when and input is None:
                    input = call.input
                matches, remarks = rule.test(call, input)
            except Exception as error:
                return Verdict("deny", rule.verdict.rule, f"the rule failed: {error!r}")
            if matches:
                verdicts.append(_with_remarks(rule.verdict, remarks))
            else:
                doubts += [f"{rule.verdict.rule} does not apply: {remark}" for remark in remarks]
        return strictest(verdicts) if verdicts else _with_remarks(self._default, doubts)

    def _find_rules(self, tool: str) -> list["_CompiledRule"]:
        return [rule for rule in self._rules if rule.tools.match(tool)]


def policy(
    *,
    allow: str | Iterable[str] = (),
    ask: str | Iterable[str] = (),
    deny: str | Iterable[str] = (),
    rules: Iterable[Rule | Mapping[str, Any]] = (),
    default: Permission = "allow",
) -> RulePolicy:
    """Make a policy from globs of tool names, and from rules given as `Rule`s or as plain dicts.

    Deny beats ask, which beats allow, which beats the default, whatever the order. A rule with no
    `id` gets one such as `ask:refund`. A faulty rule raises `ValueError` here, not at the first call.
    """
    listed: dict[Permission, str | Iterable[str]] = {"allow": allow, "ask": ask, "deny": deny}
    named = [
        Rule(glob, decision)
        for decision, globs in listed.items()
        for glob in ([globs] if isinstance(globs, str) else globs)
    ]
    if isinstance(rules, Mapping | Rule):
        raise ValueError("rules must be a list of rules, not a single rule")
    return RulePolicy([*rules, *named], default)


def strict_policy(
    *,
    allow: str | Iterable[str] = (),
    ask: str | Iterable[str] = (),
    deny: str | Iterable[str] = (),
    rules: Iterable[Rule | Mapping[str, Any]] = (),
) -> RulePolicy:
    """Make a `policy` that denies every call that no rule matches."""
    return policy(allow=allow, ask=ask, deny=deny, rules=rules, default="deny")


def compose_policies(*policies: PermissionPolicy) -> PermissionPolicy:
    """Make a policy whose verdict is the strictest of its members'. A member that raises denies.

    Between equal verdicts, one that names a rule wins. `check` is async only if a member's is.
    """
    return _Composed(policies)


def strictest(verdicts: Sequence[Verdict]) -> Verdict:
    """The strictest verdict: the first that names a rule, among equals. If it asks, the others that do."""
    winner = verdicts[0] if len(verdicts) == 1 else max(verdicts, key=_weight)
    if winner.decision != "ask" or len(verdicts) == 1:
        return winner
    asking = [each for it in (winner, *verdicts) if it.decision == "ask" for each in (it, *it.others)]
    first, *others = dict.fromkeys(replace(each, others=()) for each in asking)
    return replace(
        first, others=tuple(each for each in others if each.rule or each.reason or each.requirement)
    )


def requirements_of(*verdicts: Verdict) -> tuple[Requirement, ...]:
    """What the rules that ask demand, once each."""
    asking = [each for it in verdicts if it.decision == "ask" for each in (it, *it.others)]
    return tuple(dict.fromkeys(replace(it.requirement, rule=it.rule) for it in asking if it.requirement))


def tools_named_by(policy: PermissionPolicy) -> list[str]:
    """The names and globs in a policy's rules, as far as it is made of ours."""
    if isinstance(policy, _Composed):
        return [name for member in policy.policies for name in tools_named_by(member)]
    return [name for rule in policy._rules for name in rule.globs] if isinstance(policy, RulePolicy) else []


@dataclass(frozen=True, slots=True)
class _Composed:
    policies: tuple[PermissionPolicy, ...]

    def check(self, call: ToolCall) -> Verdict | Awaitable[Verdict]:
        return _consult(iter(self.policies), call, Verdict("allow"))


def _consult(
    rest: Iterator[PermissionPolicy], call: ToolCall, so_far: Verdict
) -> Verdict | Awaitable[Verdict]:
    try:
        for member in rest:
            verdict = member.check(call)
            if not isinstance(verdict, Verdict):
                return _consult_after(verdict, rest, call, so_far)
            so_far = strictest([so_far, verdict])
    except Exception as error:
        return _failed(error)
    return so_far


async def _consult_after(
    pending: Awaitable[Verdict], rest: Iterator[PermissionPolicy], call: ToolCall, so_far: Verdict
) -> Verdict:
    try:
        verdict = _consult(rest, call, strictest([so_far, await pending]))
    except Exception as error:
        return _failed(error)
    return verdict if isinstance(verdict, Verdict) else await verdict


def _weight(verdict: Verdict) -> tuple[int, bool, bool]:
    return STRICTNESS[verdict.decision], bool(verdict.rule), bool(verdict.reason and not verdict.rule)


def _with_remarks(verdict: Verdict, remarks: Sequence[str]) -> Verdict:
    if not remarks:
        return verdict
    said = "; ".join(remarks)
    return replace(verdict, reason=f"{verdict.reason} ({said})" if verdict.reason else said)


def _failed(error: Exception) -> Verdict:
    return Verdict("deny", "error", f"a policy failed: {error!r}")


@dataclass(frozen=True, slots=True)
class _CompiledRule:
    tools: re.Pattern[str]
    when: tuple[tuple[list[str], Condition], ...]
    where: Callable[[ToolCall], object] | None
    verdict: Verdict
    globs: Sequence[str]

    def test(self, call: ToolCall, input: object) -> tuple[bool, list[str]]:
        """Whether the rule matches, and what a person might not expect about that."""
        allows, remarks = self.verdict.decision == "allow", []
        for path, condition in self.when:
            if self.verdict.requirement and path[0] == getattr(call, "unreadable", None):
                continue  # Or hiding a command would trade its quorum for any one approver.
            values = list(_look_up(input, path))
            results = [it for value in values for it in ([False] if value is _MISSING else condition(value))]
            if allows and not (results and all(results)):
                is_plain_miss = not any(results) and None not in results
                return False, [] if is_plain_miss else [_remark(path, values, results, "not every item")]
            if not allows and all(result is False for result in results):
                return False, []
            if not allows and (True not in results or len(results) > 1):
                remarks.append(_remark(path, values, [True] if True in results else results, "an item"))
        if self.where is None:
            return True, remarks
        answer = self.where(call)
        if inspect.iscoroutine(answer):  # It would count as true without ever running.
            answer.close()
            raise TypeError("where must not be async")
        return (True, remarks) if answer else (False, [])


def _remark(path: list[str], values: list[object], results: list[bool | None], items: str) -> str:
    """It names no value, because a reason reaches people from whom the value is masked."""
    name = ".".join(path)
    if None not in results:
        return f"{items} of {name} matches"
    if len(values) > 1 or isinstance(values[0], list):
        return f"an item of {name} cannot be compared"
    return f"{name} is {_KINDS.get(type(values[0]), 'a number')}, which cannot be compared"


def _compile_rules(rules: Iterable[Rule | Mapping[str, Any]]) -> Iterator[_CompiledRule]:
    generated_ids: Counter[str] = Counter()
    for rule in rules:
        try:
            yield _compile_rule(rule if isinstance(rule, Rule) else _rule_from(rule), generated_ids)
        except ValueError as error:
            raise ValueError(f"{error}, in the rule {rule!r}") from None


def _rule_from(entries: object) -> Rule:
    if not isinstance(entries, Mapping):
        raise ValueError("expected a Rule or a dict")
    known = [field.name for field in fields(Rule)]
    for key in entries:
        if key not in known:
            raise ValueError(f"unknown key {key!r} (the keys are {', '.join(known)})")
    for key in ("tool", "decision"):
        if key not in entries:
            raise ValueError(f"the key {key!r} is missing")
    return Rule(**entries)


def _compile_rule(rule: Rule, generated_ids: Counter[str]) -> _CompiledRule:
    _require_decision(rule.decision, "decision")
    globs = [rule.tool] if isinstance(rule.tool, str) else rule.tool
    if not (isinstance(globs, Sequence) and globs and all(glob and isinstance(glob, str) for glob in globs)):
        raise ValueError("tool must be a name, a glob or a list of them")
    if rule.where is not None and (not callable(rule.where) or inspect.iscoroutinefunction(rule.where)):
        raise ValueError("where must be a plain (not async) function of the call")
    if not (isinstance(rule.id, str) and isinstance(rule.reason, str)):
        raise ValueError("id and reason must be text")
    if not isinstance(rule.when, Mapping | None):
        raise ValueError("when must map fields of the input to conditions")
    when = tuple((_path(path), compile_condition(test, path)) for path, test in (rule.when or {}).items())

    id = rule.id
    if not id:
        id = f"{rule.decision}:{','.join(globs)}"
        generated_ids[id] += 1
        if generated_ids[id] > 1:
            id += f"#{generated_ids[id]}"
    requirement = read_requirement(rule.approvers, rule.quorum, rule.escalate)
    if requirement and rule.decision != "ask":
        key = "approvers" if requirement.approvers else "quorum" if requirement.quorum > 1 else "escalate"
        raise ValueError(f"{key} has no effect here, since only a rule that asks has people to ask")
    verdict = Verdict(rule.decision, id, rule.reason, requirement=requirement)
    return _CompiledRule(compile_globs(globs), when, rule.where, verdict, globs)


def _require_decision(value: object, name: str) -> None:
    if not isinstance(value, str) or value not in STRICTNESS:
        raise ValueError(f"{name} must be 'allow', 'ask' or 'deny', not {value!r}")


def _path(path: object) -> list[str]:
    if not isinstance(path, str) or "" in path.split("."):
        raise ValueError(f"{path!r} is not a dot path such as 'customer.email'")
    return path.split(".")


def _look_up(value: object, path: list[str]) -> Iterator[object]:
    """The value at `path`. A step that names a field of a list is taken into each of its items."""
    if not path:
        yield value
    elif isinstance(value, dict):
        yield from _look_up(value.get(path[0], _MISSING), path[1:])
    elif isinstance(value, list) and not path[0].isdecimal():
        for item in value:
            yield from _look_up(item, path)
    elif isinstance(value, list) and int(path[0]) < len(value):
        yield from _look_up(value[int(path[0])], path[1:])
    else:
        yield _MISSING
