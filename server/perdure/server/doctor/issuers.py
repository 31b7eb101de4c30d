"""The check that each issuer's keys can be had, and that staff can be sent to it."""

import asyncio
from collections.abc import AsyncIterator

from perdure.server.config import Config
from perdure.server.doctor.findings import Finding, counted
from perdure.server.identity.errors import IssuerError
from perdure.server.identity.issuer import Issuer


async def examine_issuers(config: Config) -> AsyncIterator[Finding]:
    checks = (_examine(Issuer(name, table)) for name, table in config.auth.items())
    for finding in await asyncio.gather(*checks):
        yield finding


async def _examine(issuer: Issuer) -> Finding:
    table, name = issuer.table, f"auth.{issuer.name}"
    try:
        keys = await issuer.fetch_keys()
        for endpoint in ("authorization_endpoint", "token_endpoint") if table.client_id else ():
            await issuer.endpoint(endpoint)
    except IssuerError as error:
        return Finding("issuers", "fault", f"{name}: {error}. Check issuer and jwks_url.")
    if not keys:
        problem = f"{table.issuer} has no key for {' or '.join(table.algorithms)}"
        return Finding("issuers", "fault", f"{name}: {problem}. Set algorithms to what it signs with.")
    sign_in = f" It must allow the console's address with /sign-in/{issuer.name}/done." * bool(
        table.client_id
    )
    return Finding(
        "issuers", "ok", f"{name}: {table.issuer} has {counted(len(keys), 'usable key')}.{sign_in}"
    )
