"""How the daemon's own process calls it, and the console that it serves from there."""

from contextlib import AbstractAsyncContextManager
from typing import Any

from perdure.client import Client
from perdure.server.daemon import Serving


def connect(serving: Serving, token: str, **options: Any) -> Client:
    settings = serving.config.server
    if not (cert := settings.tls_cert) or not (key := settings.tls_key):
        return Client(serving.address, token, tls=False, **options)
    from perdure.web.hosting import Tls

    name = Tls(cert, key).host_name()  # The certificate may not name the address that we call.
    return Client(serving.address, token, tls_ca=cert, tls_cert=cert, tls_key=key, tls_name=name, **options)


def console(serving: Serving) -> AbstractAsyncContextManager[str]:
    from perdure.web.console import running_console
    from perdure.web.hosting import Tls

    settings = serving.config.server
    cert, key = settings.tls_cert, settings.tls_key
    return running_console(
        settings.web,
        lambda token: connect(serving, token),
        own_token=serving.token,
        tls=Tls(cert, key, settings.tls_client_ca) if cert and key else None,
        insecure=settings.insecure,
        or_any_port="web" not in settings.model_fields_set,  # A second daemon need only change --listen.
    )
