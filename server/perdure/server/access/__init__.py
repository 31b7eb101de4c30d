"""Who is calling, and whether they may."""

from perdure.server.access.authentication import Access as Access
from perdure.server.access.callers import (
    DEFAULT_TENANT as DEFAULT_TENANT,
    OWNER as OWNER,
    ROLES as ROLES,
    Caller as Caller,
    Role as Role,
)
from perdure.server.access.token_secrets import digest as digest, new_secret as new_secret
