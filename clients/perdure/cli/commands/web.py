"""`perdure web`."""

import asyncio
from pathlib import Path

from perdure.cli.failures import CommandError


def web(
    *,
    listen: str = "127.0.0.1:7438",
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    insecure: bool = False,
) -> None:
    """Serve the web console and the AG-UI and MCP endpoints for the daemon that PERDURE_SERVER names.

    Args:
        listen: `HOST:PORT` for the console.
        tls_cert: A PEM certificate, to serve HTTPS.
        tls_key: Its key.
        insecure: Allow listening beyond this machine without TLS, and answer to any host name.
    """
    from perdure.client import Client
    from perdure.client.discovery import Discovery
    from perdure.web.console import running_console
    from perdure.web.hosting import Tls, until_stopped

    if bool(tls_cert) != bool(tls_key):
        raise CommandError("HTTPS needs both --tls-cert and --tls-key.")
    tls = Tls(tls_cert, tls_key) if tls_cert and tls_key else None
    own_token = Discovery(None, None).endpoint(0).token

    async def run() -> None:
        async with running_console(
            listen,
            lambda token: Client(token=token),
            own_token=own_token,
            tls=tls,
            insecure=insecure,
            flag="--listen",
        ):
            await until_stopped()

    asyncio.run(run())
