"""Sessions that nobody wrote an eval for, as result files."""

import asyncio
import fcntl
import json
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path

from perdure.client import Client, RefusedError, Session
from perdure.evals.errors import EvalError
from perdure.evals.logs import SessionLog, with_children
from perdure.evals.reports.artifacts import fingerprint
from perdure.evals.reports.run_folder import DEFAULT_OUT, check_writable, write_run
from perdure.evals.results import Assertion, Attempt
from perdure.kernel import Done

_CLOCK_SLACK_S = 60.0


def recorded_attempt(log: SessionLog) -> Attempt:
    """A log as an attempt whose one assertion is that its last run succeeded."""
    events, done = log.events, log.done
    attempt = Attempt(log.session, log.agent, log.model, log, recorded_at=time.time())
    if events:
        began = next((event for event in events if event.type == "run_start"), events[0])
        attempt.started_at, attempt.duration_s = began.time, max(events[-1].time - began.time, 0.0)
    if done is None:
        attempt.skip_reason = "its last run has not ended"
    elif done.reason == "error":
        attempt.error = done.error or "the run failed"
    else:
        detail = "" if done.reason == "stop" else f"the run ended with {done.reason}"
        attempt.assertions.append(Assertion("succeeded", float(not detail), detail))
    return attempt


async def record_sessions(
    client: Client, sessions: Iterable[str], out: Path | str = DEFAULT_OUT, *, redact: bool = True
) -> Path:
    """Write one run folder under `out` in which each session is an eval, and return the folder."""
    logs = [await with_children(client, id, await client.log(id)) for id in dict.fromkeys(sessions)]
    if not logs:
        raise EvalError("There is nothing to record. Name a session, or pass --follow.")
    return await asyncio.to_thread(write_run, list(map(recorded_attempt, logs)), Path(out), redact=redact)


async def follow_runs(
    client: Client, out: Path | str = DEFAULT_OUT, *, redact: bool = True
) -> AsyncGenerator[Path, None]:
    """Write a run folder as each run ends, and yield it, for ever.

    It begins with the runs that ended since `out` was last followed. The folders themselves are the
    record of what is done, so no crash can make it write a run twice.
    """
    out, began = Path(out), time.time()
    with _sole_follower(out):
        mark = out / ".followed-since"
        follower = _Follower(client, out, redact, since=_read_mark(mark, began))
        _write_mark(mark, follower.since)
        async with aclosing(client.watch_sessions()) as changes:
            await anext(changes)  # Listening first leaves no gap after the listing.
            async for folder in follower.record(
                await client.sessions(parent="", active_after=follower.since)
            ):
                yield folder
            _write_mark(mark, max(follower.since, began - _CLOCK_SLACK_S))
            async for change in changes:
                async for folder in follower.record(change.changed):
                    yield folder


class _Follower:
    def __init__(self, client: Client, out: Path, redact: bool, since: float) -> None:
        self.since = since
        self._client = client
        self._out = out
        self._redact = redact
        self._written = set(_fingerprints(out))

    async def record(self, sessions: Iterable[Session]) -> AsyncGenerator[Path, None]:
        for session in sessions:
            if session.parent:
                continue
            try:
                history = await self._client.log(session.id)
            except RefusedError as error:
                if error.code == "not_found":
                    continue
                raise
            # What a fork copied from its source belongs to the source.
            after_seq = max((event.seq for event in history if event.type == "forked"), default=0)
            for done in [event for event in history[after_seq:] if isinstance(event, Done)]:
                so_far = history[: done.seq]
                name = fingerprint(SessionLog(session.id, so_far))
                if done.time >= self.since and name not in self._written:
                    attempt = recorded_attempt(
                        await with_children(self._client, session.id, so_far, after_seq)
                    )
                    attempt.description = f"run {done.run}"
                    folder = await asyncio.to_thread(write_run, [attempt], self._out, redact=self._redact)
                    self._written.add(name)
                    yield folder
                after_seq = done.seq


@contextmanager
def _sole_follower(out: Path) -> Iterator[None]:
    check_writable(out)
    with open(out / ".follow.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EvalError(f"Another recorder is following into {out}. Stop it, or use --out.") from None
        yield


def _fingerprints(out: Path) -> Iterator[str]:
    for summary in out.glob("[!.]*/summary.json"):
        with suppress(OSError, ValueError, LookupError, TypeError):  # Other tools write here too.
            yield from (result["fingerprint"] for result in json.loads(summary.read_bytes())["results"])


def _read_mark(mark: Path, default: float) -> float:
    try:
        return float(mark.read_text())
    except FileNotFoundError:
        return default
    except ValueError:
        raise EvalError(f"{mark} should hold a Unix time. Delete it to follow from now.") from None


def _write_mark(mark: Path, moment: float) -> None:
    draft = mark.with_suffix(".new")
    draft.write_text(repr(moment))
    draft.replace(mark)
