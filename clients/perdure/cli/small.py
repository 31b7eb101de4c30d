"""The `perdure` command of the small install, which has no cyclopts. It runs `worker` by itself."""

import argparse
import asyncio
import inspect
import os
import signal
import sys
from importlib import metadata
from typing import Any, NoReturn

import docstring_parser
from packaging.requirements import Requirement

from perdure import cli
from perdure.cli.commands.worker import worker
from perdure.cli.failures import explain
from perdure.client import reveal


def main() -> NoReturn:
    if not (lacking := _lacking_for_the_full_install()):
        cli.main()
    command = sys.argv[1] if sys.argv[1:] else ""
    if command == "--version":
        print(f"perdure {metadata.version('perdure')}")
        sys.exit(0)
    if command != "worker":
        sys.exit(
            "perdure: This is the small install, whose only command is `perdure worker`. The others need "
            f"more packages, such as {lacking}. Install perdure from the same place without "
            "#subdirectory=clients/python, or run `pip install .` in a clone."
        )
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    options = _worker_options(sys.argv[2:])
    try:
        asyncio.run(worker(*options.pop("tools"), **options))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        if (line := explain(error)) is None:
            raise
        sys.exit(f"perdure: {' '.join(reveal(line).split())}")
    sys.exit(0)


def _lacking_for_the_full_install() -> str:
    """The first requirement of the full install that this environment does not meet, if there is one."""
    for needed in map(Requirement, metadata.requires("perdure") or ()):
        if needed.marker and needed.marker.evaluate({"extra": "full"}):
            try:
                if needed.specifier.contains(metadata.version(needed.name), prereleases=True):
                    continue
            except metadata.PackageNotFoundError:
                pass
            return f"{needed.name}{needed.specifier}"
    return ""


def _worker_options(arguments: list[str]) -> dict[str, Any]:
    """Read from the signature and docstring, as cyclopts does, so that both installs take the same flags."""
    doc = docstring_parser.parse(inspect.getdoc(worker) or "")
    helps = {param.arg_name: param.description for param in doc.params}
    parser = argparse.ArgumentParser("perdure worker", description=doc.short_description, allow_abbrev=False)
    for name, parameter in inspect.signature(worker).parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            parser.add_argument(name, nargs="*", help=helps[name])
        else:
            default, flag = parameter.default, f"--{name.replace('_', '-')}"
            kind, required = parameter.annotation, default is parameter.empty
            parser.add_argument(flag, type=kind, default=default, required=required, help=helps[name])
    return vars(parser.parse_intermixed_args(arguments))
