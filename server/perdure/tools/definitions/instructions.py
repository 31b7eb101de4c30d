"""A project's instructions for agents, from the AGENTS.md in its workspace."""

import json
import os
from dataclasses import replace
from pathlib import Path

from perdure import kernel
from perdure.kernel.internal import clean_text, describe
from perdure.tools.folder import Folder, split
from perdure.tools.session_folder import in_thread
from perdure.tools.text_files import is_binary, read_config_text
from perdure.tools.workspace import is_replay, workspace_of

CHARS_MAX = 32_000
_BYTES_MAX = 8 * CHARS_MAX + 8  # More than that many line ends take in UTF-32.
_LOGGED = "perdure.instructions"


class WorkspaceInstructions(kernel.Middleware):
    """Adds a file of the agent's `Workspace` to the system prompt.

    It is read as each run starts and then comes from the log, so a run that resumes is sent the same text.
    """

    def __init__(self, file: str = "AGENTS.md") -> None:
        try:
            split(file)
        except kernel.ToolError:
            raise ValueError(f"{file!r} is not a plain path inside the workspace") from None
        self.file = file

    async def before_agent(self, ctx: kernel.TurnContext) -> None:
        workspace = workspace_of(ctx)
        root = workspace.template or workspace.folder
        # A session gets no folder just to find that there is no such file.
        if not is_replay(ctx) and (workspace.setup or not root or os.path.lexists(root / self.file)):
            root = await workspace.enter(ctx, changes=False)
        text, problem = await in_thread(lambda: self._read(root, workspace.hidden)) if root else ("", "")
        if [text, problem] != _logged(ctx):
            ctx.emit(_LOGGED, [text, problem])
            if problem:
                ctx.warn(f"{self.file}: {problem}", "instructions")

    async def wrap_model_call(
        self, ctx: kernel.ModelCallContext, next: kernel.NextModelCall
    ) -> kernel.ModelResponse:
        if not (text := _logged(ctx)[0]):
            return await next()
        parts = ctx.request.system, f"The project's instructions, from {self.file} in the workspace:", text
        return await next(ctx.replace(request=replace(ctx.request, system="\n\n".join(filter(None, parts)))))

    def _read(self, root: Path, hidden: tuple[Path, ...]) -> tuple[str, str]:
        """The text, and what people should know of how it was read."""
        folder = Folder(root, hidden)
        if not os.path.lexists(root / self.file):
            return "", ""
        try:
            data = folder.read(folder.resolve(self.file), _BYTES_MAX)
        except (OSError, kernel.ToolError) as error:
            return "", f"It was not read: {getattr(error, 'strerror', None) or describe(error)}"
        text, doubt = read_config_text(data)
        if is_binary(text):
            return "", "It was not read, as it is not text. Save it as UTF-8."
        if len(text) > CHARS_MAX:
            doubt = f"Only its first {CHARS_MAX:,} characters are in the prompt."
            text = f"{text[:CHARS_MAX]}\n[{doubt}]"
        return clean_text(text.strip()), doubt


def _logged(ctx: kernel.Context) -> list[str]:
    text, problem = json.loads(ctx.state.custom.get(_LOGGED, '["", ""]'))
    return [text, problem]
