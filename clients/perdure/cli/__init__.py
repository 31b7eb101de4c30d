"""The `perdure` command."""

from collections.abc import Sequence
from typing import NoReturn


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command and exit."""
    from perdure.cli import app  # Not sooner, since the small install lacks its parser.

    app.main(arguments)
