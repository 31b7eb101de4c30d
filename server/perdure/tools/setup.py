"""The command that makes a new workspace ready."""

from dataclasses import dataclass
from pathlib import Path

from perdure.kernel import Sandbox, ToolError
from perdure.tools.processes import run_command

_SHOWN_CHARS_MAX = 4_000


@dataclass(frozen=True, slots=True)
class Setup:
    """A shell command that runs in `sandbox` on each new copy of the template, before any other use."""

    command: str
    sandbox: Sandbox
    timeout_s: float = 600.0

    def __post_init__(self) -> None:
        if not self.command.strip() or not self.timeout_s > 0:
            raise ValueError("a set-up needs a command, and a timeout_s above 0")

    async def run(self, folder: Path) -> None:
        """Raise `ToolError`, with the end of the output, unless it succeeds."""
        try:
            result = await run_command(self.sandbox, folder, self.command, self.timeout_s)
        except ValueError as error:
            raise ToolError(f"The workspace's set-up command was not run: {error}.") from None
        if result.exit_code:
            how = f"failed with exit code {result.exit_code}"
            how = f"was stopped after {self.timeout_s:g} s" if result.timed_out else how
            output = result.output.rstrip()
            output = "…" * (len(output) > _SHOWN_CHARS_MAX) + output[-_SHOWN_CHARS_MAX:]
            raise ToolError(f"The workspace's set-up command {how}.\n{output}".rstrip())
