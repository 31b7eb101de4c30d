"""The `perdure` command."""

from perdure.cli.app import main

__all__ = ["main"]
