"""`perdure serve`."""

from pathlib import Path


def serve(
    *,
    config: Path | None = None,
    listen: str | None = None,
    web: str | None = None,
    database: str | None = None,
    data_dir: Path | None = None,
    insecure: bool = False,
    reload: bool = False,
) -> None:
    """Run the daemon.

    Args:
        config: The config file. By default `perdure.toml`, if this folder has one.
        listen: `HOST:PORT` for the gRPC API.
        web: `HOST:PORT` for the web console, or `off`.
        database: A Postgres URL. Without one, the daemon runs its own Postgres in the data folder.
        data_dir: The folder for the token, workspaces and that Postgres.
        insecure: Allow listening beyond this machine without TLS.
        reload: Reload the agents whenever the config, a module beside it or a prompt file is saved.
    """
    from perdure.embed.frontend import console
    from perdure.server import daemon

    daemon.serve(
        config=config,
        frontend=console,
        reload=reload,
        listen=listen,
        web=web,
        database=database,
        data_dir=data_dir,
        insecure=insecure,
    )
