"""Writing a run's folder, which appears whole or not at all."""

import errno
import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from perdure.evals.errors import EvalError
from perdure.evals.reports.artifacts import run_files
from perdure.evals.results import Attempt
from perdure.kernel.internal import clean_text

DEFAULT_OUT = Path(".niceeval")


def write_run(
    attempts: Sequence[Attempt], out: Path, *, redact: bool = True, strict: bool = False, not_started: int = 0
) -> Path:
    """Write a new folder under `out`, named for when the last attempt ended or was recorded."""
    ended = max(attempt.recorded_at or attempt.ended_at for attempt in attempts)
    stamp = datetime.fromtimestamp(ended, UTC).strftime("%Y-%m-%dT%H-%M-%S")
    names = (stamp if copy == 1 else f"{stamp}-{copy:03}" for copy in itertools.count(1))
    try:
        while True:
            folder = next(out / name for name in names if not os.path.lexists(out / name))
            files = run_files(attempts, folder.name, redact=redact, strict=strict, not_started=not_started)
            if _publish(files, folder):
                return folder
    except OSError as error:
        raise unwritable(out, error) from error


def check_writable(out: Path) -> None:
    """Make `out`, or fail before any work is done whose results could not be kept."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not os.access(out, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise unwritable(out, error) from error


def unwritable(out: Path, error: OSError) -> EvalError:
    return EvalError(f"Cannot write to {out}: {error.strerror}. Name another folder with --out.")


def _publish(files: Iterable[tuple[str, str]], folder: Path) -> bool:
    """False if another writer took the name meanwhile."""
    draft = folder.with_name(f".draft-{uuid.uuid4().hex}")
    try:
        for name, text in files:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            with open(draft / name, "wb") as file:
                file.write(clean_text(text).encode())
                file.flush()
                os.fsync(file.fileno())
        draft.rename(folder)
        return True
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST) and folder.is_dir():
            return False
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
