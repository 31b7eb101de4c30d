"""Who a JWT's claims describe, and what the config lets them do."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from perdure.kernel import RefusedError, User, Voter
from perdure.kernel.internal import checked_user
from perdure.server.config.values import ID_PATTERN
from perdure.server.identity.errors import UnauthenticatedError
from perdure.server.identity.issuer import Issuer
from perdure.storage.queries.tokens import Token

GROUPS_MAX = 256
GROUP_CHARS_MAX = 128

_STAFF_ROLES = ("view", "run", "approve", "admin")


@dataclass(frozen=True, slots=True)
class Person:
    """`token` has the user's name and groups, and the roles that the issuer's table gives them."""

    issuer: Issuer
    user: User
    token: Token


def person_in(claims: Mapping[str, Any], issuer: Issuer, expires_at: float) -> Person:
    """The claims must have been verified."""
    table = issuer.table
    tenant = _claim(claims, table.tenant_claim) if table.tenant_claim else table.tenant
    if not (isinstance(tenant, str) and ID_PATTERN.fullmatch(tenant)):
        raise UnauthenticatedError(f"the JWT has no tenant's name in its claim {table.tenant_claim!r}")
    groups = _groups(_claim(claims, table.groups_claim), table.groups_claim)
    try:
        user = checked_user(User(_claim(claims, table.user_claim), table.issuer, groups))
    except RefusedError as error:
        raise UnauthenticatedError(
            f"the JWT has no user in its claim {table.user_claim!r}: {error}"
        ) from None
    if not Voter(user.name).is_named(user.name):  # It reads as two people, so `second_person` would miss it.
        raise UnauthenticatedError(f"the JWT has a {table.user_claim!r} that cannot be told from other names")
    return admitted(issuer, user, tenant, expires_at)


def admitted(issuer: Issuer, user: User, tenant: str, expires_at: float) -> Person:
    """Give a user their roles. One who gets none is refused, since any token may view."""
    table = issuer.table
    granted = {*table.roles, *(role for group in user.groups for role in table.group_roles.get(group, ()))}
    if not granted:
        raise RefusedError(
            "forbidden", f"{user.name} has no role here. Ask to be put in a group that has one"
        )
    roles = tuple(role for role in _STAFF_ROLES if role in granted) or ("chat",)
    return Person(
        issuer, user, Token(user.name, tenant, roles, 0.0, user.groups, expires_at, (*table.agents,))
    )


def _claim(claims: Mapping[str, Any], name: str) -> Any:
    """A name with dots is a path, unless there is a claim of just that name, such as a URL."""
    if name in claims:
        return claims[name]
    value: Any = claims
    for part in name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def _groups(value: object, claim: str) -> tuple[str, ...]:
    listed = [] if value is None else [value] if isinstance(value, str) else value
    if (
        not isinstance(listed, list)
        or len(listed) > GROUPS_MAX
        or not all(isinstance(it, str) for it in listed)
    ):
        raise UnauthenticatedError(f"the JWT has a {claim!r} that is no list of at most {GROUPS_MAX} groups")
    # No config could name the others.
    return tuple(dict.fromkeys(it for it in listed if 0 < len(it) <= GROUP_CHARS_MAX and it.isprintable()))
