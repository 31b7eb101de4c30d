"""Running `perdure demo`, and seeing what it leaves behind."""

import os
from pathlib import Path

import pexpect

from tests.machine.processes import is_running
from tests.support.model_server import wait_for

LAST_WORDS = "The agent outlived its daemon."


class Tour:
    """Its temporary files go in `folder`, and each process that it starts has `folder` in its arguments."""

    def __init__(self, perdure, folder, *arguments, **env):
        self.folder = folder
        self.command = [perdure, "demo", *arguments]
        self.env = {**os.environ, "TMPDIR": str(folder), "NO_COLOR": "1", "PROMPT_TOOLKIT_NO_CPR": "1", **env}
        for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
            self.env.pop(name, None)

    @property
    def options(self):
        return {"cwd": self.folder, "env": self.env, "encoding": "utf-8"}

    def on_terminal(self, timeout_s=300):
        return pexpect.spawn(self.command[0], self.command[1:], timeout=timeout_s, **self.options)

    def files_left(self):
        """What is left in the tour's folder, once every process of its has gone."""
        wait_for(lambda: not self.processes(), "the tour's processes to end")
        assert not list(self.folder.glob("perdure-llama-*"))
        return sorted(path.name for path in self.folder.glob("perdure-demo-*/*"))

    def processes(self):
        found = []
        for arguments in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                if bytes(self.folder) in arguments.read_bytes() and is_running(arguments.parent.name):
                    found.append(int(arguments.parent.name))
            except OSError:
                continue
        return found

    def written(self):
        return {path.name: path.read_text() for path in self.folder.glob("perdure-demo-*/workspace/*")}
