"""An agent's rules: made from its table, checked against its tools, and passed down to its subagents."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from perdure.kernel import PermissionPolicy, Rule, Tool, ToolCall, Verdict, policy
from perdure.kernel.internal import judge
from perdure.machine.logs import get_logger
from perdure.server.agents.conditions import never_met
from perdure.server.config import AgentConfig, Config
from perdure.server.config.agent_tables import SubagentConfig
from perdure.server.config.mistakes import not_among
from perdure.tools import with_builtin_defaults

_READ_SPILLED = "read_spilled"
_When: TypeAlias = Mapping[str, Mapping[str, Any]]
_log = get_logger()


def configured_policy(config: Config, name: str) -> PermissionPolicy:
    """The policy that an agent's table spells out."""
    settings = config.agents[name]
    rules = [Rule(**rule.model_dump()) for rule in settings.rules]
    for index, rule in enumerate(rules):
        try:
            policy(rules=[rule])
        except ValueError as error:
            problem = str(error).partition(", in the rule ")[0]
            key = next((it for it in ("approvers", "quorum", "escalate") if problem.startswith(it)), "when")
            raise config.mistake("agents", name, "rules", index, key, problem=problem) from None
        deadline_s = settings.approval_deadline_s
        if deadline_s and any(step.after_s >= deadline_s for step in settings.rules[index].escalate):
            problem = (
                f"approval_deadline_s denies the request after {deadline_s:g} s, before it would escalate"
            )
            raise config.mistake("agents", name, "rules", index, "escalate", problem=problem)
    # It shows the model only what the model has already been shown.
    allow = [*settings.allow, _READ_SPILLED]
    return policy(allow=allow, ask=settings.ask, deny=settings.deny, rules=rules, default=settings.default)


def inherited_policy(ancestors_own: PermissionPolicy, builtins: Iterable[str]) -> PermissionPolicy:
    """What an ancestor's policy denies or asks about, for a subagent that has the tools `builtins`.

    Commands are judged piece by piece, but a tool that no rule names is left to the subagent's own policy.
    """
    return _Allowing(with_builtin_defaults(_Allowing(ancestors_own, "inherited"), builtins), "")


@dataclass(frozen=True, slots=True)
class _Allowing:
    """Puts all that `policy` allows down to `rule`."""

    policy: PermissionPolicy
    rule: str

    async def check(self, call: ToolCall) -> Verdict:
        verdict = await judge(self.policy, call)
        return Verdict("allow", self.rule) if verdict.decision == "allow" else verdict


@dataclass(frozen=True, slots=True)
class Toolkit:
    """An agent's tools as far as they are known at start: the names of some begin with one of `prefixes`."""

    tools: Mapping[str, Tool | None]
    prefixes: Sequence[str] = ()
    named_in_python: Sequence[str] = ()  # By the policy of an agent that the config does not spell out.


def check_rules(config: Config, toolkits: Mapping[str, Toolkit]) -> None:
    """Refuse a rule for a tool, argument or value that isn't there: it would let the call through."""
    for name, settings in config.agents.items():
        if isinstance(settings, SubagentConfig):  # It has its parent's rules, and fewer tools.
            continue
        reach = [toolkits[other] for other in _with_descendants(config, name)]
        # Only a warning, since agents written in Python may share one policy.
        for named in reach[0].named_in_python:
            if problem := _unknown_tool([named], reach):
                _log.warning("a rule in an agent's policy matches no tool", agent=name, problem=problem)
        for key, globs, when in _rules_of(settings):
            kits = reach[:1] if key[0] in ("retry_safe", "ask_if_unknown") else reach
            if problem := _unknown_tool(globs, kits):
                raise config.mistake("agents", name, *key, problem=problem)
            if problem := _unmet_condition(globs, when, kits):
                raise config.mistake("agents", name, *key[:-1], "when", problem=problem)


def _with_descendants(config: Config, name: str) -> list[str]:
    found = [name]
    for agent in found:
        found += [child for child in dict.fromkeys(config.agents[agent].subagents) if child not in found]
    return found


def _rules_of(settings: AgentConfig) -> Iterator[tuple[tuple[str | int, ...], Sequence[str], _When]]:
    for key in ("allow", "ask", "deny", "retry_safe", "ask_if_unknown"):
        yield (key,), getattr(settings, key), {}
    for index, rule in enumerate(settings.rules):
        yield ("rules", index, "tool"), rule.tool, rule.when or {}


def _unknown_tool(globs: Sequence[str], kits: Sequence[Toolkit]) -> str:
    known = dict.fromkeys([*(name for kit in kits for name in kit.tools), _READ_SPILLED])
    prefixes = tuple(prefix for kit in kits for prefix in kit.prefixes)
    for name in globs:
        is_glob = set(name) & set("*?[") and ":" not in name  # A tool's name has no `module:` before it.
        if name not in known and not is_glob and not name.startswith(prefixes):
            return not_among(name, [*known, *(f"{prefix}*" for prefix in prefixes)], "tool")
    return ""


def _unmet_condition(globs: Sequence[str], when: _When, kits: Sequence[Toolkit]) -> str:
    """Each tool must have the argument, and each value must fit one of the tools."""
    schemas = {name: [tool.parameters for kit in kits if (tool := kit.tools.get(name))] for name in globs}
    known = {name: found for name, found in schemas.items() if found}
    pooled = [schema for found in known.values() for schema in found]
    for path, condition in when.items() if known else ():
        problems = [never_met(name, found, path, {}) for name, found in known.items()]
        if problem := next(filter(None, problems), "") or never_met(
            " or ".join(known), pooled, path, condition
        ):
            return problem
    return ""
