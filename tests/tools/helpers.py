"""Shared by the tools' tests."""

import os
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path

from perdure.kernel import ToolResult, create_agent, fake_provider, tool_call
from perdure.tools import BUILTIN_TOOLS, Workspace


class Worker:
    """An agent with every built-in tool, whose model makes the calls that a test hands it."""

    def __init__(self, root, *, template=None, folder=None, setup=None, tools=(), middleware=(), **settings):
        self.workspace = Workspace(root, template=template, folder=folder, setup=setup)
        self._replies, self.requests = [], []
        self.agent = create_agent(
            fake_provider(self._reply),
            tools=[*BUILTIN_TOOLS.values(), *tools],
            middleware=[self.workspace, *middleware],
            **{"session_id": "s", **settings},
        )

    def _reply(self, request):
        self.requests.append(request)
        return self._replies.pop(0) if self._replies else "Done."

    @property
    def path(self):
        return self.workspace.path("default", self.agent.session_id)

    async def run(self, *turns):
        """One run, with a call or a list of calls for each turn. Returns their results."""
        before = len(await self.agent.history())
        self._replies[:] = turns
        self.outcome = await self.agent.send("Go.")
        return [event for event in (await self.agent.history())[before:] if isinstance(event, ToolResult)]

    async def call(self, tool, /, **input):
        (result,) = await self.run(tool_call(tool, **input))
        return result

    async def text(self, tool, /, **input):
        result = await self.call(tool, **input)
        assert result.status == "completed", result.content
        return result.content

    async def error(self, tool, /, **input):
        result = await self.call(tool, **input)
        assert result.status == "failed", result.content
        return result.content

    async def events(self, type):
        return [event for event in await self.agent.history() if event.type == type]


def make_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


GIT = "git -c user.name=test -c user.email=test@example.com"


def shell(folder, command, input=b""):
    """Run a command as the person who owns `folder` would, with no git config of this machine's."""
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["bash", "-ec", command], cwd=folder, input=input, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode()


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


class Sleepers:
    """A command that starts three processes, one of which leaves its session, and a count of them."""

    def __init__(self):
        self._seconds = f"100.{secrets.randbelow(10**9)}"
        sleep = f"sleep {self._seconds}"
        self.command = f"(setsid {sleep} &); {sleep} & {sleep}"

    @property
    def count(self):
        count = 0
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with suppress(OSError):
                count += Path(f"/proc/{pid}/cmdline").read_text("latin-1") == f"sleep\0{self._seconds}\0"
        return count
