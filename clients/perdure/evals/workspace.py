"""A workspace eval's two ends: the fixture's files before the agent runs, and the validation tests after."""

import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from perdure.client import Client, CommandResult
from perdure.evals.errors import EvalError
from perdure.evals.reports.artifacts import json_text, o11y
from perdure.evals.results import Attempt
from perdure.evals.trials import Definition

_LEFT_OUT = frozenset({".git", ".venv", "__pycache__", ".pytest_cache", "node_modules"})
_BATCH_BYTES = 4_000_000
_FILE_BYTES_MAX = 16_000_000
_TAIL_LINES = 20


def files_in(folder: Path, *, but: Path | None = None, under: str = "") -> Iterator[tuple[str, bytes]]:
    """Each file's path and content, leaving out caches and whatever is, or links into, the folder `but`."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        for path in (Path(parent, name) for name in sorted(names)):
            if path.is_file() and not (but and path.resolve().is_relative_to(but)):
                if path.stat().st_size > _FILE_BYTES_MAX:
                    raise EvalError(f"{path} is over {_FILE_BYTES_MAX} bytes, too large for a workspace eval")
                yield (under / path.relative_to(folder)).as_posix(), path.read_bytes()


async def put_files(client: Client, session: str, files: Iterable[tuple[str, bytes]]) -> None:
    batch: dict[str, bytes] = {}
    size = 0
    for path, content in files:
        batch[path], size = content, size + len(path) + len(content)
        if size >= _BATCH_BYTES:
            await client.put_files(session, batch)
            batch, size = {}, 0
    if batch:
        await client.put_files(session, batch)


async def put_tests(client: Client, definition: Definition, attempt: Attempt) -> str:
    """Add the tests and `__niceeval__/results.json` to the idle session's workspace. Return their command."""
    tests, observed = definition.tests, json_text({"o11y": o11y(attempt.log, attempt.duration_s)})
    files = [
        *(files_in(tests, under=tests.name) if tests else ()),
        ("__niceeval__/results.json", observed.encode()),
    ]
    await put_files(client, attempt.log.session, files)
    return (
        definition.test_command or f"python -m pytest -q {shlex.quote(f'./{tests.name}' if tests else '.')}"
    )


def how_it_ended(command: str, result: CommandResult) -> str:
    """With the end of its output."""
    ending = "timed out" if result.timed_out else f"exited with {result.exit_code}"
    return "\n".join([f"`{command}` {ending}", *result.output.splitlines()[-_TAIL_LINES:]])
