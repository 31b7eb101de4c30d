"""`perdure eval`."""

import asyncio
import os
import re
import shutil
import signal
import traceback
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, TypeAlias

from cyclopts import App, Parameter

from perdure.cli.common import POSITIVE, Json, SessionId, connect
from perdure.cli.display.eval_report import Report
from perdure.cli.display.output import note, print_json, print_table, say
from perdure.cli.failures import CommandError, explain
from perdure.cli.temporary_daemon import TemporaryDaemon, new_folder
from perdure.client import Client
from perdure.evals import follow_runs, record_sessions
from perdure.evals.comparison.changes import compare
from perdure.evals.comparison.files import locate, read_run
from perdure.evals.discovery import discover, selected
from perdure.evals.replay.capture import capture_session, eval_file_name
from perdure.evals.reports.junit import junit_xml
from perdure.evals.reports.run_folder import DEFAULT_OUT, check_writable, write_run
from perdure.evals.runner import plan_trials, run_trials

app = App(name="eval", help="Record, run and view evals.")

_EVALS = Path("evals")
_FAILED, _CRASHED, _INTERRUPTED = 1, 2, 130
_Names: TypeAlias = Annotated[Sequence[str], Parameter(consume_multiple=False)]


@app.command
def run(
    path: Path = _EVALS,
    /,
    *,
    only: _Names = (),
    tag: _Names = (),
    agent: _Names = (),
    model: _Names = (),
    runs: Annotated[int | None, POSITIVE] = None,
    live: bool = False,
    judge: str = "",
    strict: bool = False,
    baseline: Path | None = None,
    timeout: Annotated[float | None, POSITIVE] = None,
    jobs: Annotated[int, POSITIVE] = 4,
    config: Path | None = None,
    out: Path = DEFAULT_OUT,
    junit: Path | None = None,
    no_redact: bool = False,
) -> int:
    """Run evals, on the daemon that PERDURE_SERVER names or else on a temporary one.

    Args:
        path: A folder, an eval's file or an experiment's file. By default `evals`.
        only: Run only this id, folder or pattern. May be repeated.
        tag: Run only evals with this tag. May be repeated.
        agent: Run each eval on this agent. May be repeated.
        model: Run each eval on this configured model. May be repeated.
        runs: Try each this many times, and report pass rates.
        live: Replay captured sessions with the agent's model, not the recorded one.
        judge: The configured model that judges answers.
        strict: Fail also when a soft assertion falls short.
        baseline: A run's folder, or a folder of runs. Print what got worse since, and fail only on that.
        timeout: Seconds for each attempt. By default the eval's own, or 600.
        jobs: How many attempts run at once. 4 by default.
        config: Start a temporary daemon from this config. By default `perdure.toml`.
        out: Where run folders go. By default `.niceeval`.
        junit: Also write JUnit XML to this file.
        no_redact: Leave secrets in the output and the files.
    """
    evals, experiment = discover(path)
    evals = selected(evals, only, tag)
    experiment = replace(
        experiment,
        agents=agent or experiment.agents,
        models=model or experiment.models,
        runs=runs or experiment.runs,
    )
    root, earlier = locate(baseline) if baseline else (out, [])
    if len(earlier) == 1:
        read_run(root, earlier[0])  # A broken one is found before anything is spent.
    check_writable(out)
    stop = asyncio.Event()

    async def main() -> bool:
        async with _daemon(config) as client:
            trials = await plan_trials(client, evals, experiment, judge=judge, live=live, timeout_s=timeout)
            report = Report(trials, strict=strict, redact=not no_redact, on_closed_pipe=stop.set)
            with report.progress(), _stopping_on_signal(stop):
                attempts = await run_trials(
                    client, trials, jobs=jobs, stop=stop, on_start=report.on_start, on_end=report.on_end
                )
            report.rates(attempts)
            failed, folder, left = (
                any(it.fails(strict=strict) for it in attempts),
                None,
                len(trials) - len(attempts),
            )
            if attempts:
                folder = write_run(attempts, out, redact=not no_redact, strict=strict, not_started=left)
                if junit:
                    xml = junit_xml(attempts, strict=strict, redact=not no_redact, not_started=left)
                    _write(junit, xml, "--junit")
                if baseline:
                    comparison = compare(read_run(out, folder.name), root, earlier, picked=True)
                    report.changes(comparison, baseline)
                    failed = not comparison.passed
            report.finish(attempts, folder)
            return failed

    try:
        failed = asyncio.run(main())
    except Exception as error:
        if explain(error) is not None or isinstance(error, BrokenPipeError):
            raise
        traceback.print_exc()
        return _CRASHED
    return _INTERRUPTED if stop.is_set() else _FAILED * failed


@app.command(name="list")
def list_evals(path: Path = _EVALS, /, *, json: Json = False) -> None:
    """List the evals that `run` would find.

    Args:
        path: A folder, an eval's file or an experiment's file. By default `evals`.
    """
    evals, _ = discover(path)
    if json:
        for it in evals:
            print_json({"id": it.id, "tags": it.tags, "description": it.description})
    else:
        rows = [(it.id, ",".join(it.tags), it.description) for it in evals]
        print_table(["id", "tags", "description"], rows, empty="There are no evals.")


@app.command
def capture(
    session: SessionId, /, *, out: Path | None = None, force: bool = False, no_redact: bool = False
) -> None:
    """Write an eval that replays a real session, and print its path.

    Args:
        out: The file, whose name ends in `.eval.py`, or a folder for it. By default `evals`.
        force: Replace the file if it exists.
        no_redact: Leave secrets in the file.
    """

    async def main() -> str:
        async with connect() as client:
            return await capture_session(client, session, redact=not no_redact)

    out = out or _EVALS
    file = out if out.suffix == ".py" else out / eval_file_name(session)
    if not file.name.endswith(".eval.py"):
        raise CommandError(f"{file} would never be found: an eval's name must end in .eval.py.")
    if file.exists() and not force:
        raise CommandError(f"{file} exists. Name another file with --out, or replace it with --force.")
    source = asyncio.run(main())
    _write(file, source.encode(), "--out")
    if cut := re.search(r"^It stops before .*", source, re.MULTILINE):
        note(cut[0])
    say(str(file))


@app.command
def view(folder: Path = DEFAULT_OUT, /, *, listen: str | None = None, no_open: bool = False) -> None:
    """Show results in a local page, the latest run first.

    Args:
        folder: The folder of run folders, or one of them. By default `.niceeval`.
        listen: `HOST:PORT` for the page.
        no_open: Do not open a browser.
    """
    from perdure.web.eval_viewer import serve_viewer

    serve_viewer(folder, listen=listen, open_browser=not no_open)


@app.command
def record(
    *sessions: str,
    out: Path = DEFAULT_OUT,
    follow: bool = False,
    min_score: float | None = None,
    max_score: float | None = None,
    no_redact: bool = False,
) -> None:
    """Write sessions as niceeval result files, and print the folder.

    Args:
        sessions: The sessions to record.
        out: Where run folders go.
        follow: Record every run as it ends, first catching up since this folder was last followed.
        min_score: Record the sessions in which a reply has feedback of at least this score.
        max_score: Or of at most this score. With named sessions, these two choose among them.
        no_redact: Leave secrets in the files.
    """
    by_score = min_score is not None or max_score is not None
    if follow and by_score:
        raise CommandError("A run has no feedback yet when it ends, so --follow cannot choose by score.")
    if follow == bool(sessions or by_score):
        raise CommandError("Name the sessions to record or pass --follow, but not both.")

    async def main() -> None:
        async with connect() as client:
            chosen = list(sessions)
            if by_score:
                ratings = await client.ratings(min_score=min_score, max_score=max_score)
                chosen = [it.session for it in ratings if not sessions or it.session in sessions]
                if not chosen:
                    raise CommandError("No session has feedback with such a score.")
            if not follow:
                return say(str(await record_sessions(client, chosen, out, redact=not no_redact)))
            note(f"Recording each run into {out} as it ends. Ctrl-C stops.")
            async for folder in follow_runs(client, out, redact=not no_redact):
                say(str(folder))

    asyncio.run(main())


@asynccontextmanager
async def _daemon(config: Path | None) -> AsyncIterator[Client]:
    """Never the daemon that happens to run on this machine: its config may be older than the file's."""
    if os.environ.get("PERDURE_SERVER") and not config:
        async with connect() as client:
            yield client
        return
    note("Starting a temporary daemon…")
    # With PERDURE_TEMPORARY the daemon ignores the config's database, addresses and webhook.
    daemon = TemporaryDaemon(new_folder("perdure-eval-"), config, os.environ | {"PERDURE_TEMPORARY": "1"})
    try:
        await daemon.start()
        async with daemon.client(patience_s=5) as client:
            if pools := ", ".join(pool.name for pool in await client.pools()):
                note(
                    f"It has no workers, so it lacks the tools of: {pools}. "
                    "Offline replays do without. For other evals, set PERDURE_SERVER to a daemon with them."
                )
            yield client
    finally:
        await daemon.stop()
        shutil.rmtree(daemon.folder, ignore_errors=True)


@contextmanager
def _stopping_on_signal(stop: asyncio.Event) -> Iterator[None]:
    """The first signal keeps the results so far. A second ends the command at once."""
    loop, numbers = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)

    def restore() -> None:
        for number in numbers:
            loop.remove_signal_handler(number)

    def on_signal() -> None:
        restore()
        stop.set()

    for number in numbers:
        loop.add_signal_handler(number, on_signal)
    try:
        yield
    finally:
        restore()


def _write(file: Path, content: bytes, option: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        raise CommandError(f"Cannot write {file}: {error.strerror}. Name another with {option}.") from None
