"""The sandbox that confines nothing."""

from perdure.kernel.interfaces.strategies import Command


class NoopSandbox:
    """A `Sandbox` that runs every command as it is. It is a library agent's default."""

    def wrap(self, command: Command) -> Command:
        return command


noop_sandbox = NoopSandbox
