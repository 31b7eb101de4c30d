"""The async client."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Self

from perdure.client.admin_calls import AdminCalls
from perdure.client.approval_calls import ApprovalCalls
from perdure.client.connection import Connection
from perdure.client.desk.decisions import DecisionCalls
from perdure.client.discovery import Discovery, tls_credentials
from perdure.client.executors.calls import PoolCalls
from perdure.client.file_calls import FileCalls
from perdure.client.link import Tls
from perdure.client.run_calls import RunCalls
from perdure.client.schedule_calls import ScheduleCalls
from perdure.client.session_calls import SessionCalls
from perdure.client.usage_calls import UsageCalls
from perdure.kernel import User
from perdure.kernel.internal import checked_user


class Client(
    RunCalls,
    ApprovalCalls,
    DecisionCalls,
    SessionCalls,
    FileCalls,
    ScheduleCalls,
    UsageCalls,
    PoolCalls,
    AdminCalls,
):
    """A daemon's whole API, in the kernel's own types. It connects on first use, within one event loop.

    Streams carry on from their cursor when the daemon restarts, and commands are sent again with the same
    id, so they apply once. Pass your own `command_id` to keep that promise across your own restarts.
    A refusal raises the kernel's `RefusedError`; any other failure raises a `ClientError`.

    Args:
        server: `HOST:PORT`, or several replicas with commas between. By default `PERDURE_SERVER`, else the
            daemon of this machine's data folder.
        token: By default `PERDURE_TOKEN`, else the data folder's token if the server is that folder's.
        user: Act for this user: new sessions are theirs, and no others can be reached. Give a `User` to
            name their issuer, if the daemon has customers from several.
        tls: By default on if `PERDURE_TLS` is set or any of the three PEM files is named.
        tls_ca: The authority to trust in place of the usual ones. By default `PERDURE_TLS_CA`.
        tls_cert: The client's certificate. By default `PERDURE_TLS_CERT`.
        tls_key: Its key. By default `PERDURE_TLS_KEY`.
        tls_name: The name to expect in the daemon's certificate, if not its host. By default
            `PERDURE_TLS_NAME`.
        patience_s: How long to keep trying once a daemon is lost. One never reached is an error at once.
        silence_s: How long a stream may go without even a heartbeat before it is opened again.
        on_connection: Called with `False` when the daemon is lost and with `True` when it is back.
    """

    def __init__(
        self,
        server: str | None = None,
        token: str | None = None,
        *,
        user: User | str | None = None,
        tls: bool | None = None,
        tls_ca: str | Path | None = None,
        tls_cert: str | Path | None = None,
        tls_key: str | Path | None = None,
        tls_name: str | None = None,
        patience_s: float = 120.0,
        silence_s: float = 45.0,
        on_connection: Callable[[bool], object] | None = None,
    ) -> None:
        credentials = tls_credentials(tls, tls_ca, tls_cert, tls_key)
        discovery = Discovery(server, token)
        name = tls_name or os.environ.get("PERDURE_TLS_NAME", "").strip()
        security = Tls(credentials, name) if credentials else None
        user = None if user is None else checked_user(User(user) if isinstance(user, str) else user)
        self._connection = Connection(discovery, security, patience_s, silence_s, on_connection, user)

    @property
    def server(self) -> str:
        """The address of the replica in use."""
        return self._connection.address

    @property
    def online(self) -> bool:
        """False from when the daemon is lost until a call gets through again."""
        return self._connection.online

    async def close(self) -> None:
        """Cancel the calls that are still open. Runs carry on."""
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
