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

from perdure.evals.errors import EvalError
from perdure.web.eval_viewer import rates
from perdure.web.eval_viewer.attempt import VIEWS, waterfall_of
from perdure.web.eval_viewer.files import Folder, Run, read_run, run_names
from perdure.web.forms import number
from perdure.web.guard import Guard
from perdure.web.hosting import Port, hosting, is_loopback, until_stopped
from perdure.web.rendering import page, static_files, url

_DEFAULT_ADDRESS = "127.0.0.1:7439"
_RUNS_PER_PAGE = 30
_CELLS_PER_PAGE = 200
_LOOK_BACK_RUNS = 20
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
        Route("/runs/{run}", pages.run),
        Route("/runs/{run}/{index}", pages.attempt),
        Route("/runs/{run}/{index}/{file}", pages.file),
        static_files(),
    ]
    handlers = dict.fromkeys((HTTPException, EvalError, Exception), _failed)
    return Guard(Starlette(routes=routes, exception_handlers=handlers), local_only=local_only)


def _locate(folder: Path) -> tuple[Path, str]:
    """The folder of runs, and the page to open."""
    if Folder(folder, folder).has("summary.json"):
        run = folder.resolve()
        read_run(run.parent, run.name)
        return run.parent, url("runs", run.name)
    if not (names := run_names(folder)):
        cause = "holds no run with a summary.json" if folder.exists() else "does not exist"
        raise EvalError(f"{folder} {cause}. Make a run with `perdure eval run`, or name another folder.")
    if len(names) == 1:
        read_run(folder, names[0])  # There is nothing else to show.
    return folder, "/"


@dataclass(frozen=True)
class _Stretch(Generic[_T]):
    """One page of a long list."""

    rows: Sequence[_T]
    start: int
    size: int
    total: int


def _stretch(request: Request, rows: Sequence[_T], size: int) -> _Stretch[_T]:
    start = min(number(request.query_params.get("start", ""), "start"), max(len(rows) - 1, 0))
    return _Stretch(rows[start : start + size], start, size, len(rows))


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
                runs[name] = summary, rates.group_of(summary.results)
            except EvalError as error:
                problems[name] = str(error)
        return page("viewer/runs.html", root=self._root.absolute(), names=names, runs=runs, problems=problems)

    def run(self, request: Request) -> Response:
        run = self._run(request)
        whole, only = rates.group_of(run.summary.results), request.query_params.get("only", "")
        cells = [cell for cell in whole.cells() if not only or only in cell.counts]
        cells.sort(key=lambda cell: (rates.VERDICTS.index(cell.worst[1].verdict), cell.first.id))
        contenders, earlier = whole.contenders(), self._run_before(run)
        before = earlier and rates.group_of(earlier.summary.results)
        return page(
            "viewer/run.html",
            run=run,
            whole=whole,
            only=only,
            cells=_stretch(request, cells, _CELLS_PER_PAGE),
            plot=contenders and rates.plot(contenders),
            earlier=earlier,
            before=before,
            changes=before and rates.changes(before, whole),
        )

    def attempt(self, request: Request) -> Response:
        run, index, folder = self._attempt(request)
        chosen = request.query_params.get("view", "")
        if chosen not in VIEWS:
            raise HTTPException(404, "An attempt has no such view.")
        view, problem = VIEWS[chosen], ""
        try:  # The assertions are worth seeing even if this file is broken.
            rows = view.read(folder, file) if (file := view.file_in(folder)) else ()
        except EvalError as error:
            rows, problem = (), str(error)
        return page(
            "viewer/attempt.html",
            run=run,
            index=index,
            cell=next(it for it in rates.group_of(run.summary.results).cells() if index in it.attempts),
            views={
                name: it.label for name, it in VIEWS.items() if name in ("", chosen) or it.file_in(folder)
            },
            view=chosen,
            file=file,
            shown=_stretch(request, rows, view.page_size),
            problem=problem,
            waterfall_of=waterfall_of,
        )

    def file(self, request: Request) -> Response:
        (_, _, folder), name = self._attempt(request), request.path_params["file"]
        if name not in _FILES or not folder.has(name):
            raise HTTPException(404, "That attempt has no such file.")
        return PlainTextResponse(folder.text(name))

    def _run(self, request: Request) -> Run:
        if (name := request.path_params["run"]) not in run_names(self._root):
            raise HTTPException(404, "There is no such run in this folder.")
        return read_run(self._root, name)

    def _attempt(self, request: Request) -> tuple[Run, int, Folder]:
        run, index = self._run(request), number(request.path_params["index"], "The attempt")
        if index >= len(run.summary.results):
            raise HTTPException(404, "That run has no such attempt.")
        return run, index, run.artifacts(run.summary.results[index])

    def _run_before(self, run: Run) -> Run | None:
        """The last one that had any of the same evals. Recorded sessions share the folder."""
        names, ids = run_names(self._root), {result.id for result in run.summary.results}
        for name in names[names.index(run.name) + 1 :][:_LOOK_BACK_RUNS]:
            with contextlib.suppress(EvalError):
                earlier = read_run(self._root, name)
                if any(result.id in ids for result in earlier.summary.results):
                    return earlier
        return None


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
