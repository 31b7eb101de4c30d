"""The `perdure` command."""

from perdure.cli.app import main as main
