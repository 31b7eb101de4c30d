"""The table of commands, and how one ends. A command's module is imported only when it is used."""

import atexit
import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Literal, NoReturn

from cyclopts import (
    App,
    CycloptsError,
    Group,
    MissingArgumentError,
    Parameter,
    UnknownCommandError,
    UnusedCliTokensError,
)

COMMANDS = {
    "Start here": (
        ("demo", "demo:demo", "Watch an agent survive kill -9, with a real model."),
        ("init", "init:init", "Write a starter config, tool and eval."),
        ("serve", "serve:serve", "Run the daemon."),
        ("worker", "worker:worker", "Serve tools from this process to a daemon."),
    ),
    "Runs": (
        ("run", "runs:run", "Send a prompt and follow the run."),
        ("chat", "chat:chat", "Talk with an agent."),
        ("watch", "runs:watch", "Follow a session until no run is open."),
        ("steer", "runs:steer", "Give the model a message before its next call."),
        ("cancel", "runs:cancel", "Stop a run, its tasks and its subagents."),
        ("withdraw", "runs:withdraw", "Take back input that the model has not read."),
        ("signal", "signals:signal", "Send a session an event that a tool waits for."),
        ("schedules", "schedules:app", "List, create, pause and trigger schedules."),
        ("tasks", "tasks:app", "List, start, follow and cancel background tasks."),
    ),
    "Approvals": (
        ("approvals", "inbox.approvals:approvals", "List what waits for a person."),
        ("approve", "inbox.approvals:approve", "Allow a call."),
        ("deny", "inbox.approvals:deny", "Deny a call or decline a question."),
        ("answer", "inbox.approvals:answer", "Answer a question, or give a call's real result."),
    ),
    "Sessions": (
        ("sessions", "sessions:sessions", "List sessions."),
        ("session", "sessions:app", "Show or create one session."),
        ("log", "sessions:log", "Print a session's stored events."),
        ("files", "files:files", "List the files that a session's agent wrote."),
        ("fetch", "files:fetch", "Save one of a session's files."),
        ("patch", "files:patch", "Print the agent's changes as a patch, for `git apply`."),
        ("fork", "repair:fork", "Copy a session up to an event."),
        ("rewind", "repair:rewind", "Take a session back to an event."),
        ("hide", "repair:hide", "Stop showing the model one event."),
        ("compact", "repair:compact", "Make a session's context smaller."),
        ("reconfigure", "repair:reconfigure", "Change a session's agent, model or budget."),
        ("feedback", "usage:feedback", "Score a reply."),
        ("delete", "repair:delete", "Erase a session and its subagents."),
        ("erase", "erase:erase", "Erase a person, with all of their sessions."),
        ("erasures", "erase:erasures", "List the erasures."),
    ),
    "More": (
        ("eval", "evals:app", "Record, run and view evals."),
        ("web", "web:web", "Serve the web console by itself."),
        ("usage", "usage:usage", "Show tokens and cost by day, user, agent, model or label."),
        ("agents", "admin:agents", "List the daemon's agents."),
        ("pools", "pools:app", "List the pools of workers, and their calls."),
        ("token", "admin:app", "Create, list and revoke tokens."),
        ("whoami", "admin:whoami", "Show the daemon and the token in use."),
        ("doctor", "doctor:doctor", "Check the config, models, database and logs."),
        ("migrate", "doctor:migrate", "Bring the database's schema up to date."),
        ("completion", "app:completion", "Print a completion script for a shell."),
    ),
}

_USAGE_STATUS = 2
_EXPECTED_COMMANDS = {  # Other daemons have these.
    "start": "`perdure serve` runs the daemon.",
    "stop": "Ctrl-C or SIGTERM stops the daemon, and `perdure cancel` stops a run.",
    "status": "`perdure doctor` checks the daemon, and `perdure sessions` lists what it is doing.",
}


def build_app() -> App:
    app = App(
        name="perdure",
        help="Host AI agents whose whole state is an append-only event log.",
        help_format="plaintext",  # Markdown's parser is slow to import.
        version=_version,
        default_parameter=Parameter(negative=(), show_default=False),
    )
    for position, (title, commands) in enumerate(COMMANDS.items()):
        group = Group(title, sort_key=position)
        for order, (name, target, summary) in enumerate(commands):
            package = "perdure.cli" if target.startswith("app:") else "perdure.cli.commands"
            app.command(f"{package}.{target}", name=name, help=summary, group=group, sort_key=order)
    for flag in ("--help", "--version"):
        app[flag].group = group
    return app


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command and exit. A failure that we expect is one line on standard error."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # gRPC would log what we are about to say in plain words.
    gc.set_threshold(10_000)  # At the usual 700, imports and steps under way are searched over and over.
    atexit.register(gc.freeze)  # A last search for garbage would take a tenth of a short command's time.
    _prepare_streams()
    try:
        status = build_app()(arguments, print_error=False, exit_on_error=False, result_action="return_value")
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        if error.errno == errno.ENOSPC:
            _fail(f"Cannot write: {error.strerror}.", 1)
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except CycloptsError as error:
        _fail(_usage_mistake(error), _USAGE_STATUS)
    except Exception as error:
        from perdure.cli.failures import explain

        if (line := explain(error)) is None:
            raise
        _fail(line, 1)
    sys.exit(status if isinstance(status, int) else 0)


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a completion script for a shell."""
    print(build_app().generate_completion(shell=shell))


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # Our caller closed it.
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _usage_mistake(error: CycloptsError) -> str:
    typed = next(iter(error.unused_tokens or ()), None)
    if isinstance(error, UnusedCliTokensError):
        mistake = f"{typed!r} is one argument too many. Text with spaces goes in quotes."
    elif isinstance(error, MissingArgumentError) and error.argument and typed is None:
        mistake = f"{error.argument.name} is missing. {error.argument.parameter.help or ''}".rstrip()
    elif error.command_chain or not isinstance(error, UnknownCommandError) or typed is None:
        mistake = str(error)
    elif typed.startswith("-"):
        mistake = f"Name a command first. Options such as {typed} come after it."
    elif typed in _EXPECTED_COMMANDS:
        mistake = f"There is no command {typed!r}. {_EXPECTED_COMMANDS[typed]}"
    else:  # Cyclopts would import every command to word this.
        from difflib import get_close_matches

        names = [name for commands in COMMANDS.values() for name, _, _ in commands]
        guesses = [f" Did you mean `{name}`?" for name in get_close_matches(typed, names, 1)]
        mistake = f"There is no command {typed!r}.{''.join(guesses)}"
    command = " ".join(["perdure", *(error.command_chain or ())])
    return f"{mistake if mistake.endswith(('.', '?')) else mistake + '.'} See `{command} --help`."


def _fail(message: str, status: int) -> NoReturn:
    from perdure.cli.display.output import one_line

    print(f"perdure: {one_line(message)}", file=sys.stderr)
    sys.exit(status)


def _version() -> str:
    from importlib.metadata import version

    return f"perdure {version('perdure')}"
