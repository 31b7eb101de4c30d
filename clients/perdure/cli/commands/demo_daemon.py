"""The tour's daemon and its config."""

import contextlib
import json
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from perdure.cli.temporary_daemon import TemporaryDaemon, new_folder
from perdure.machine import cache_dir

_CONFIG = """\
[server]
log_level = "error"
log_format = "text"
drain_s = 0

[agents.writer]
tools = ["write_file"]
ask = ["write_file"]
workspace = "workspace"
max_turns = 4
retries = 2
"""


class DemoDaemon(TemporaryDaemon):
    """The user's own daemon and database must stay out of this. The cache is shared."""

    def __init__(self, folder: Path) -> None:
        self.workspace = folder / "workspace"
        self.config = folder / "perdure.toml"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PERDURE_")}
        super().__init__(folder, self.config, inherited | {"PERDURE_CACHE_DIR": str(cache_dir())})


@contextlib.asynccontextmanager
async def demo_daemon(model: str, base_url: str | None, codec: str | None) -> AsyncIterator[DemoDaemon]:
    """A daemon that is not yet started. Afterwards its database is gone, and after a failure all of it is."""
    daemon = DemoDaemon(new_folder("perdure-demo-"))
    unwanted = daemon.folder
    try:
        daemon.workspace.mkdir(0o700)
        daemon.config.touch(0o600)
        keys = {"model": _from_any_folder(model), "base_url": base_url, "codec": codec}
        given = [f"{key} = {json.dumps(it, ensure_ascii=False)}\n" for key, it in keys.items() if it]
        daemon.config.write_text(_CONFIG + "".join(given), "utf-8", errors="replace")
        yield daemon
        unwanted = daemon.data_dir
    finally:
        await daemon.stop()
        shutil.rmtree(unwanted, ignore_errors=True)


def _from_any_folder(model: str) -> str:
    provider, _, name = model.partition(":")
    return f"local:{os.path.abspath(name)}" if provider == "local" and os.path.isfile(name) else model
