"""A tool that runs in another process, as its executor describes it."""

import hashlib
import re

from perdure.kernel.types.errors import RefusedError
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.text import parse_object

REMOTE_TOOLS_MAX = 256
REMOTE_SPECS_CHARS_MAX = 1_000_000
REMOTE_TIMEOUT_S_MAX = 7 * 86_400.0
"""Also the limit of a tool that names none, since an executor can fail in ways that nobody notices."""

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,63}")


@frozen
class RemoteToolSpec:
    """What `define_tool` takes, with `parameters` as JSON text."""

    name: str
    description: str = ""
    parameters: str = '{"type":"object","properties":{}}'
    timeout_s: float | None = None  # 600 if it is left out.
    retry_safe: bool = False
    ask_if_unknown: bool = False
    version: str = ""
    paths: tuple[str, ...] = ()
    commands: tuple[str, ...] = ()
    needs_approval: bool = False

    @property
    def digest(self) -> str:
        """Differs if anything does. A call goes only to an executor whose tool has the same."""
        told = (self.name, self.description, self.parameters, self.version, self.paths, self.commands)
        after_a_fault = (float(self.timeout_s or 0), self.retry_safe, self.ask_if_unknown)
        return hashlib.sha256(ascii((told, after_a_fault, self.needs_approval)).encode()).hexdigest()[:16]


def check_remote_tools(specs: tuple[RemoteToolSpec, ...]) -> None:
    """Raise `RefusedError` unless a model can be offered these."""
    if len(specs) > REMOTE_TOOLS_MAX:
        raise RefusedError("limit", f"{len(specs)} tools are over the limit of {REMOTE_TOOLS_MAX}")
    if (size := sum(len(repr(spec)) for spec in specs)) > REMOTE_SPECS_CHARS_MAX:
        raise RefusedError("limit", f"the tools take {size} characters, over {REMOTE_SPECS_CHARS_MAX}")
    names = [spec.name for spec in specs]
    for spec in specs:
        if not _NAME.fullmatch(spec.name):
            raise RefusedError(
                "invalid", f"{spec.name!r:.100} is no tool's name: use up to 64 letters, digits and _.-"
            )
        if names.count(spec.name) > 1:
            raise RefusedError("invalid", f"two tools are named {spec.name!r}")
        if spec.timeout_s is not None and not 0 < spec.timeout_s <= REMOTE_TIMEOUT_S_MAX:
            raise RefusedError("invalid", f"tool {spec.name}: timeout_s must be over 0, and at most a week")
        try:
            kind = parse_object(spec.parameters).get("type", "object")
        except ValueError as error:
            raise RefusedError("invalid", f"the parameters of {spec.name} are no schema: {error}") from None
        if kind != "object":
            raise RefusedError("invalid", f"the parameters of {spec.name} must have the type 'object'")
