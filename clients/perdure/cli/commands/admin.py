"""`perdure agents`, `token` and `whoami`."""

import dataclasses
import time
from typing import Annotated, Literal, TypeAlias

from cyclopts import App, Parameter

from perdure.cli.common import Json, connect, seconds_in
from perdure.cli.display.output import ago, note, print_fields, print_json, print_table, say, span
from perdure.client import Token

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
        rights = {
            "roles": ", ".join(token.roles),
            "groups": ", ".join(token.groups),
            "agents": ", ".join(token.agents),
            "expires": _expiry(token),
        }
        print_fields({"server": server, "token": token.name, "tenant": token.tenant, **rights})


def _expiry(token: Token) -> str:
    if token.expires_at is None:
        return ""
    left_s = token.expires_at - time.time()
    return f"in {span(left_s)}" if left_s > 0 else "expired"


def _is_a_span(_: object, text: str | None) -> None:
    if text is not None and not seconds_in(text):
        raise ValueError("Give a whole number and one of the units s, m, h, d and w, such as 30d.")


@app.command
async def create(
    name: str,
    /,
    *,
    role: list[Literal["chat", "view", "run", "approve", "admin", "work"]],
    pool: str = "",
    agent: list[str] | None = None,
    group: list[str] | None = None,
    expires_in: Annotated[str | None, Parameter(validator=_is_a_span)] = None,
    tenant: Tenant = "",
    json: Json = False,
) -> None:
    """Make a token and print its secret.

    Args:
        name: What the log is to call its holder. A quorum counts each name as one person.
        role: A role to give it. Repeat this for several. A customer's role, chat, goes with no other.
        pool: The pool that it serves, with the role work, which goes with no other either.
        agent: The only agent that it may use. Repeat this for several.
        group: A group that its holder is in, which rules name as approvers. Repeat this for several.
        expires_in: How long it works, such as 12h or 30d. Without this it works until it is revoked.
    """
    life_s = seconds_in(expires_in) if expires_in else None
    async with connect() as client:
        made = await client.create_token(
            name, role, tenant=tenant, groups=group or (), expires_in_s=life_s, agents=agent or (), pool=pool
        )
    if json:
        print_json(dataclasses.asdict(made.token) | {"secret": made.secret})
    else:
        say(made.secret)
        note("Keep it now: it is not shown again. Its holder sets PERDURE_TOKEN to it.")
        if group and not {"approve", "admin"} & set(role):
            note("It lacks the role approve, so its groups do not let it answer requests.", "yellow")


@app.command(name="list")
async def list_tokens(*, tenant: Tenant = "", json: Json = False) -> None:
    """List tokens, without their secrets."""
    async with connect() as client:
        tokens = await client.tokens(tenant=tenant)
    if json:
        for token in tokens:
            print_json(token)
    else:
        rows = [
            (
                it.name,
                it.tenant,
                ago(it.created_at),
                _expiry(it),
                *map(", ".join, (it.roles, it.groups, it.agents)),
            )
            for it in tokens
        ]
        print_table(
            ("name", "tenant", "created", "expires", "roles", "groups", "agents"),
            rows,
            empty="No token has been created.",
        )


@app.command
async def revoke(name: str, /, *, tenant: Tenant = "", json: Json = False) -> None:
    """Revoke a token and end its open streams.

    Args:
        name: The token's name.
    """
    async with connect() as client:
        await client.revoke_token(name, tenant=tenant)
    print_json({"name": name}) if json else say(f"Revoked {name}.")
