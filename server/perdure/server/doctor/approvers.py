"""The check that each rule which names approvers or a quorum has enough people to meet it."""

import time
from collections.abc import AsyncIterator

from perdure.kernel import Requirement, Voter, still_needed
from perdure.server.access import DEFAULT_TENANT, OWNER
from perdure.server.config import Config
from perdure.server.doctor.findings import Finding, counted
from perdure.storage import Database
from perdure.storage.queries.tokens import list_tokens

_REMEDY = "Check the group's name, or use `perdure token create NAME --role approve --group GROUP`."


async def examine_approvers(database: Database, config: Config) -> AsyncIterator[Finding]:
    """A misspelt group would otherwise show only as requests that nobody can answer."""
    checked = short = 0
    for name, agent in config.agents.items():
        for number, rule in enumerate(agent.rules, 1):
            if not (demand := Requirement("", tuple(rule.approvers or ()), rule.quorum)).restricts:
                continue
            tenants = [it for it in agent.tenants or [DEFAULT_TENANT] if not _has_issuer(config, it)]
            checked += bool(tenants)
            for tenant in tenants:
                if needed := still_needed([demand.counting(*await _approvers(database, tenant))]):
                    short += 1
                    problem = f"In tenant {tenant}, rule {number} of {name} lacks approvers: {needed}."
                    yield Finding("approvers", "warning", f"{problem} {_REMEDY}")
    if checked and not short:
        yield Finding("approvers", "ok", f"There are enough approvers for {counted(checked, 'rule')}.")


def _has_issuer(config: Config, tenant: str) -> bool:
    """Whether an issuer's people can approve there. Only the issuer knows how many they are."""
    return any(table.grants(role, tenant) for table in config.auth.values() for role in ("approve", "admin"))


async def _approvers(database: Database, tenant: str) -> list[Voter]:
    tokens = [*await list_tokens(database, tenant), *([OWNER] if tenant == OWNER.tenant else [])]
    live = (it for it in tokens if it.expires_at is None or it.expires_at > time.time())
    return [Voter(it.name, it.groups) for it in live if {"approve", "admin"} & set(it.roles)]
