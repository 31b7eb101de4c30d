"""`[auth.NAME]`: an OpenID Connect issuer whose JWTs are accepted."""

from typing import Literal

import pydantic

from perdure.server.config import values


class AuthConfig(values.Table):
    """`[auth.NAME]`."""

    issuer: str
    audience: str
    tenant: str = "default"
    tenant_claim: str | None = None
    roles: list[Literal["chat", "view", "run", "approve", "admin"]] = pydantic.Field(default_factory=list)
    agents: list[values.Name] = pydantic.Field(default_factory=list)

    def has_customers_in(self, tenant: str) -> bool:
        return "chat" in self.roles and (self.tenant_claim is not None or self.tenant == tenant)
