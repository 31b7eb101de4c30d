"""The viewer's pages. Each reads the folder afresh, so a run that ends meanwhile is there on reload."""

import asyncio
import contextlib
import threading
import webbrowser
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from perdure.evals.comparison.changes import Comparison, compare
from perdure.evals.comparison.files import Folder, Run, locate, read_run, run_names
from perdure.evals.comparison.groups import VERDICTS, Group, group_of
from perdure.evals.comparison.records import Result, Summary
from perdure.evals.errors import EvalError
from perdure.evals.reports import figures
from perdure.machine import is_loopback
from perdure.web.eval_viewer.attempt import VIEWS, waterfall_of
from perdure.web.eval_viewer.conversation import conversation, side_by_side
from perdure.web.eval_viewer.plot import plot
from perdure.web.forms import number
from perdure.web.guard import Guard
from perdure.web.hosting import Port, hosting, until_stopped
from perdure.web.rendering import page, static_files, url

_DEFAULT_ADDRESS = "127.0.0.1:7439"
_RUNS_PER_PAGE = 30
_CELLS_PER_PAGE = 200
_CHANGES_PER_PAGE = 30
_RIVAL_RUNS = 25
_RIVALS_MAX = 500
_FILES = {name for view in VIEWS.values() for name in view.files}
_T = TypeVar("_T")


def serve_viewer(folder: Path, *, listen: str | None = None, open_browser: bool = True) -> None:
    """Serve the runs in `folder`, or the run that it is, until SIGTERM or Ctrl-C. Prints where."""
    root, landing = _locate(folder)
    port = Port(listen or _DEFAULT_ADDRESS, "--listen", or_any=not listen)
    is_local, link = is_loopback(port.host), port.url + landing

    async def serve() -> None:
        async with hosting(viewer_app(root, local_only=is_local), port):
            warning = "" if is_local else " Anyone who can reach this port can read the results."
            print(f"Eval results: {link} (Ctrl-C stops){warning}", flush=True)
            if open_browser:  # Some browsers' commands return only when the window closes.
                threading.Thread(target=webbrowser.open, args=[link], daemon=True).start()
            await until_stopped()

    asyncio.run(serve())


def viewer_app(root: Path, *, local_only: bool = True) -> Guard:
    pages = _Pages(root)
    routes = [
        Route("/", pages.latest),
        Route("/runs", pages.runs),
        Route("/side-by-side", pages.side_by_side),
        Route("/runs/{run}", pages.run),
        Route("/runs/{run}/{index}", pages.attempt),
        Route("/runs/{run}/{index}/{file}", pages.file),
        static_files(),
    ]
    handlers = dict.fromkeys((HTTPException, EvalError, Exception), _failed)
    return Guard(Starlette(routes=routes, exception_handlers=handlers), local_only=local_only)


def _locate(folder: Path) -> tuple[Path, str]:
    """The folder of runs, and the page to open."""
    root, names = locate(folder)
    if len(names) == 1:
        read_run(root, names[0])  # There is nothing else to show.
    return root, "/" if root == folder else url("runs", names[0])


@dataclass(frozen=True)
class _Stretch(Generic[_T]):
    """One page of a long list."""

    rows: Sequence[_T]
    start: int
    size: int
    total: int
    parameter: str


def _stretch(request: Request, rows: Sequence[_T], size: int, parameter: str = "start") -> _Stretch[_T]:
    start = min(number(request.query_params.get(parameter, ""), parameter), max(len(rows) - 1, 0))
    return _Stretch(rows[start : start + size], start, size, len(rows), parameter)


class _Pages:
    def __init__(self, root: Path) -> None:
        self._root = root

    def latest(self, request: Request) -> Response:
        return RedirectResponse(url("runs", *run_names(self._root)[:1]), 303)

    def runs(self, request: Request) -> Response:
        names = _stretch(request, run_names(self._root), _RUNS_PER_PAGE)
        runs, problems = {}, {}
        for name in names.rows:
            try:
                summary = read_run(self._root, name).summary
                runs[name] = summary, group_of(summary.results)
            except EvalError as error:
                problems[name] = str(error)
        return _page(
            "viewer/runs.html", root=self._root.absolute(), names=names, runs=runs, problems=problems
        )

    def run(self, request: Request) -> Response:
        run, names = self._run(request.path_params["run"]), run_names(self._root)
        whole, only = group_of(run.summary.results), request.query_params.get("only", "")
        cells = [cell for cell in whole.cells() if not only or only in cell.counts]
        cells.sort(key=lambda cell: (VERDICTS.index(cell.worst[1].verdict), cell.first.id))
        against = request.query_params.get("against", "")
        earlier = [self._run(against).name] if against else names[names.index(run.name) + 1 :]
        comparison = compare(run, self._root, earlier, picked=bool(against))
        moved = [change for change in comparison.changes if change.kind != "same"]
        return _page(
            "viewer/run.html",
            run=run,
            whole=whole,
            only=only,
            cells=_stretch(request, cells, _CELLS_PER_PAGE),
            plot=(contenders := whole.contenders()) and plot(contenders),
            against=against,
            others=[name for name in names if name != run.name],
            comparison=comparison,
            moved=_stretch(request, moved, _CHANGES_PER_PAGE, "changes"),
            twin=self._twin(whole, comparison),
        )

    def side_by_side(self, request: Request) -> Response:
        sides = [self._attempt(*_run_and_index(request, side)) for side in ("left", "right")]
        left, right = (
            conversation(folder, file) if (file := VIEWS[""].file_in(folder)) else []
            for _, _, folder in sides
        )
        pairs = side_by_side(left, right)
        return _page(
            "viewer/side_by_side.html",
            sides=[(run, index, run.summary.results[index]) for run, index, _ in sides],
            shown=_stretch(request, pairs, VIEWS[""].page_size),
            different=sum(not pair.is_same for pair in pairs),
        )

    def attempt(self, request: Request) -> Response:
        run, index, folder = self._attempt(request.path_params["run"], request.path_params["index"])
        chosen = request.query_params.get("view", "")
        if chosen not in VIEWS:
            raise HTTPException(404, "An attempt has no such view.")
        view, problem = VIEWS[chosen], ""
        try:  # The assertions are worth seeing even if this file is broken.
            rows = view.read(folder, file) if (file := view.file_in(folder)) else ()
        except EvalError as error:
            rows, problem = (), str(error)
        return _page(
            "viewer/attempt.html",
            run=run,
            index=index,
            cell=next(it for it in group_of(run.summary.results).cells() if index in it.attempts),
            views={
                name: it.label for name, it in VIEWS.items() if name in ("", chosen) or it.file_in(folder)
            },
            rivals=self._rivals(run, index),
            view=chosen,
            file=file,
            has_file=bool(file and folder.has(file)),
            shown=_stretch(request, rows, view.page_size),
            problem=problem,
            waterfall_of=waterfall_of,
        )

    def file(self, request: Request) -> Response:
        _, _, folder = self._attempt(request.path_params["run"], request.path_params["index"])
        if (name := request.path_params["file"]) not in _FILES or not folder.has(name):
            raise HTTPException(404, "That attempt has no such file.")
        return PlainTextResponse(folder.text(name))

    def _run(self, name: str) -> Run:
        if name not in run_names(self._root):
            raise HTTPException(404, "There is no such run in this folder.")
        return read_run(self._root, name)

    def _attempt(self, name: str, place: str) -> tuple[Run, int, Folder]:
        run, index = self._run(name), number(place, "The attempt")
        if index >= len(run.summary.results):
            raise HTTPException(404, "That run has no such attempt.")
        return run, index, run.artifacts(run.summary.results[index])

    def _twin(self, whole: Group, comparison: Comparison) -> Summary | None:
        """The run compared with, if it made the same attempts. Only then can totals stand side by side."""
        changes = [change for change in comparison.changes if change.before or change.now.tried]
        if len({it.since for it in changes}) != 1 or not all(
            it.before and len(it.before.tried) == len(it.now.tried) for it in changes
        ):
            return None
        summary = read_run(self._root, changes[0].since).summary
        is_twin = len(group_of(summary.results).tried) == len(whole.tried) and not summary.unfinished
        return summary if is_twin else None

    def _rivals(self, run: Run, index: int) -> list[tuple[str, int, Result]]:
        """Attempts to offer beside this one: those at the same eval, or for a recording other recordings."""
        mine, found = run.summary.results[index], []
        names = run_names(self._root)
        nearest = names[max(names.index(run.name) - _RIVAL_RUNS, 0) :][: 2 * _RIVAL_RUNS]
        for name in sorted(nearest, key=lambda name: name != run.name):
            with contextlib.suppress(EvalError):  # The list of runs says what is wrong with it.
                found += [
                    (name, place, it)
                    for place, it in enumerate(read_run(self._root, name).summary.results)
                    if (it.id == mine.id or (it.recorded and mine.recorded))
                    and (name, place) != (run.name, index)
                ]
        return found[:_RIVALS_MAX]


def _run_and_index(request: Request, side: str) -> tuple[str, str]:
    name, _, index = request.query_params.get(side, "").rpartition("/")
    return name, index


def _page(template: str, **values: object) -> Response:
    return page(template, figures=figures, group_of=group_of, **values)


def _failed(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail.replace("Not Found", "There is no such page.")
            title = "Not found" if status == 404 else "That did not work"
        case EvalError():
            status, title, message = 422, "This run cannot be read", str(error)
        case _:
            status, title, message = (
                500,
                "The viewer failed",
                "This is a fault in perdure. The terminal says more.",
            )
    return page(
        "error.html", status, title=title, message=message, retry=False, home=("/runs", "See all runs")
    )
