"""Callback URLs. Each is signed with the daemons' shared key, so neither a log nor a table holds one."""

import base64
import hmac
from typing import NamedTuple

from perdure.kernel import ToolError

SECRET_PREFIX = "pc_"
_SIGNATURE_BYTES = 24


class CallbackTarget(NamedTuple):
    tenant: str
    session: str
    id: str


class Callbacks:
    def __init__(self, key: str, base_url: str) -> None:
        self.base_url = base_url
        self._key = key.encode()

    def url(self, target: CallbackTarget) -> str:
        if not self.base_url:
            raise ToolError(
                "The daemon does not know where a third party can reach it. "
                "Set public_url under [server] to the address of a web port."
            )
        return f"{self.base_url.rstrip('/')}/callbacks/{self._secret(' '.join(target).encode())}"

    def verify(self, secret: str) -> CallbackTarget | None:
        try:
            named = base64.urlsafe_b64decode(secret.removeprefix(SECRET_PREFIX) + "==")[_SIGNATURE_BYTES:]
        except ValueError:
            return None
        is_ours = hmac.compare_digest(secret, self._secret(named))
        return CallbackTarget(*named.decode().split(" ")) if is_ours else None

    def _secret(self, named: bytes) -> str:
        signature = hmac.digest(self._key, named, "sha256")[:_SIGNATURE_BYTES]
        return SECRET_PREFIX + base64.urlsafe_b64encode(signature + named).decode().rstrip("=")
