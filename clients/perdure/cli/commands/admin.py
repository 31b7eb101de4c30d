"""`perdure agents`, `token` and `whoami`."""

import dataclasses
from typing import Annotated, Literal, TypeAlias

from cyclopts import App, Parameter

from perdure.cli.common import Json, connect
from perdure.cli.display.output import ago, note, print_fields, print_json, print_table, say

Tenant: TypeAlias = Annotated[
    str, Parameter(help="Another tenant than yours. It takes the daemon's own token.")
]

app = App(name="token")


async def agents(*, json: Json = False) -> None:
    """List the daemon's agents."""
    async with connect() as client:
        catalog = await client.catalog()
    rows = []
    for agent in catalog.agents:
        is_default = agent.name == catalog.default_agent
        if json:
            print_json(dataclasses.asdict(agent) | {"default": is_default})
        name = f"{agent.name} (default)" if is_default and agent.name != "default" else agent.name
        rows.append((name, agent.model, ", ".join(tool.name for tool in agent.tools)))
    if not json:
        print_table(("name", "model", "tools"), rows, empty="The daemon has no agents.")
        note(f"Models: {', '.join(catalog.models)}")


async def whoami(*, json: Json = False) -> None:
    """Show the daemon and the token in use."""
    async with connect() as client:
        token = await client.whoami()
        server = client.server
    if json:
        print_json(dataclasses.asdict(token) | {"server": server})
    else:
        roles = ", ".join(token.roles)
        print_fields({"server": server, "token": token.name, "tenant": token.tenant, "roles": roles})


@app.command
async def create(
    name: str,
    /,
    *,
    role: list[Literal["view", "run", "approve", "admin"]],
    tenant: Tenant = "",
    json: Json = False,
) -> None:
    """Make a token and print its secret.

    Args:
        name: What the log is to call its holder.
        role: A role to give it. Repeat this for several.
    """
    async with connect() as client:
        made = await client.create_token(name, role, tenant=tenant)
    if json:
        print_json(dataclasses.asdict(made.token) | {"secret": made.secret})
    else:
        say(made.secret)
        note("Keep it now: it is not shown again. Its holder sets PERDURE_TOKEN to it.")


@app.command(name="list")
async def list_tokens(*, tenant: Tenant = "", json: Json = False) -> None:
    """List tokens, without their secrets."""
    async with connect() as client:
        tokens = await client.tokens(tenant=tenant)
    if json:
        for token in tokens:
            print_json(token)
    else:
        rows = [(it.name, it.tenant, ago(it.created_at), ", ".join(it.roles)) for it in tokens]
        print_table(("name", "tenant", "created", "roles"), rows, empty="No token has been created.")


@app.command
async def revoke(name: str, /, *, tenant: Tenant = "", json: Json = False) -> None:
    """Revoke a token and end its open streams.

    Args:
        name: The token's name.
    """
    async with connect() as client:
        await client.revoke_token(name, tenant=tenant)
    print_json({"name": name}) if json else say(f"Revoked {name}.")
