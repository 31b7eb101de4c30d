"""`[auth.NAME]`: an OpenID Connect issuer whose JWTs are accepted."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

import pydantic

from perdure.server.config import values

ISSUERS_MAX = 100
URL_CHARS_MAX = 1000

# Only public keys. With a shared secret, whoever can check a token can forge one.
_Algorithm = Literal["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_Role = Literal["chat", "view", "run", "approve", "admin"]


def _secure(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme != "https" and not values.is_on_loopback(url):
        raise ValueError("must be an https URL, unless it is on loopback")
    if "@" in parts.netloc or len(url) > URL_CHARS_MAX:
        raise ValueError(f"must have no user or password, and at most {URL_CHARS_MAX} characters")
    return url


def _auth_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):  # It is part of a URL of the console's.
        raise ValueError("an issuer's name has 1 to 64 letters, digits, _ and -")
    return name


def _stable(claim: str) -> str:
    if claim in ("email", "preferred_username"):
        raise ValueError("must be a claim that nobody can change or take over, such as sub")
    return claim


def _one_kind(roles: list[_Role]) -> list[_Role]:
    if "chat" in roles and set(roles) != {"chat"}:
        raise ValueError("the role chat goes with no other. Give staff their roles in group_roles")
    return roles


AuthName = Annotated[str, pydantic.AfterValidator(_auth_name)]
_SecureUrl = Annotated[values.Url, pydantic.AfterValidator(_secure)]
_Text = Annotated[str, pydantic.Field(min_length=1, max_length=URL_CHARS_MAX)]
_Roles = Annotated[list[_Role], values.OneOrMore, pydantic.AfterValidator(_one_kind)]


class AuthConfig(values.Table):
    """`[auth.NAME]`."""

    issuer: _SecureUrl
    audience: _Text
    jwks_url: _SecureUrl | None = None
    algorithms: Annotated[list[_Algorithm], pydantic.Field(min_length=1), values.OneOrMore] = ["RS256"]  # noqa: RUF012
    tenant: values.Id = "default"
    tenant_claim: _Text | None = None
    user_claim: Annotated[_Text, pydantic.AfterValidator(_stable)] = "sub"
    groups_claim: _Text = "groups"
    roles: _Roles = pydantic.Field(default_factory=list)
    group_roles: dict[values.Name, _Roles] = pydantic.Field(default_factory=dict)
    agents: values.Names = pydantic.Field(default_factory=list)
    requests_per_s: values.Count | None = None
    streams_per_person: values.Count | None = None
    client_id: _Text | None = None
    client_secret: values.Secret | None = None
    scopes: values.Names = pydantic.Field(default_factory=list)
    title: values.Name | None = None
    sign_in_s: Annotated[float, pydantic.Field(gt=0, le=7 * 86_400)] = 28_800.0

    @pydantic.model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.granted:
            raise ValueError("it lets nobody in. Give it roles or group_roles")
        if self.tenant_claim and "tenant" in self.model_fields_set:
            raise ValueError("give tenant or tenant_claim, not both")
        if self.agents and "admin" in self.granted:
            raise ValueError("an admin cannot be limited to agents. Give staff a table of their own")
        if self.client_secret and not self.client_id:
            raise ValueError("client_secret needs client_id")
        return self

    @property
    def granted(self) -> set[str]:
        """Every role that someone may get."""
        return {role for roles in (self.roles, *self.group_roles.values()) for role in roles}

    def grants(self, role: str, tenant: str) -> bool:
        return role in self.granted and (self.tenant_claim is not None or self.tenant == tenant)

    def has_customers_in(self, tenant: str) -> bool:
        return self.grants("chat", tenant)
