"""`perdure serve`."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from perdure.server.daemon import Serving


def serve(
    *,
    config: Path | None = None,
    listen: str | None = None,
    web: str | None = None,
    database: str | None = None,
    data_dir: Path | None = None,
    insecure: bool = False,
) -> None:
    """Run the daemon.

    Args:
        config: The config file. By default `perdure.toml`, if this folder has one.
        listen: `HOST:PORT` for the gRPC API.
        web: `HOST:PORT` for the web console, or `off`.
        database: A Postgres URL. Without one, the daemon runs its own Postgres in the data folder.
        data_dir: The folder for the token, workspaces and that Postgres.
        insecure: Allow listening beyond this machine without TLS.
    """
    from perdure.server import daemon

    daemon.serve(
        config=config,
        frontend=_console,
        listen=listen,
        web=web,
        database=database,
        data_dir=data_dir,
        insecure=insecure,
    )


def _console(serving: "Serving") -> AbstractAsyncContextManager[str]:
    from perdure.client import Client
    from perdure.web.console import running_console
    from perdure.web.hosting import Tls

    settings = serving.config.server
    cert, key = settings.tls_cert, settings.tls_key
    tls = Tls(cert, key, settings.tls_client_ca) if cert and key else None
    name = tls.host_name() if tls else None  # The certificate may not name the address that we call.

    def connect(token: str) -> Client:
        return Client(
            serving.address, token, tls=bool(tls), tls_ca=cert, tls_cert=cert, tls_key=key, tls_name=name
        )

    return running_console(
        settings.web,
        connect,
        own_token=serving.token,
        tls=tls,
        insecure=settings.insecure,
        or_any_port="web" not in settings.model_fields_set,  # A second daemon need only change --listen.
    )
