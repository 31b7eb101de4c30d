"""Attempts as the files of a niceeval run. Pure: the same attempts always give the same text."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from perdure.evals.diff import Diff, workspace_diff
from perdure.evals.logs import SessionLog
from perdure.evals.reports.masking import masked, masked_file, with_masked_files
from perdure.evals.reports.trace import spans
from perdure.evals.results import VERDICTS, Assertion, Attempt, Cell, cells, repeats
from perdure.evals.stream import Json, normalise, observations
from perdure.kernel import NO_USAGE, Usage
from perdure.kernel.internal import dump_json
from perdure.wire import event_to_json

SUBAGENTS = "__subagents__"

_NAME_CHARS_MAX = 80
_PATH_DEPTH_MAX = 10
# JSON allows these in a string, but some readers of JSON Lines take them for the end of a line.
_LINE_SEPARATORS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def run_files(
    attempts: Sequence[Attempt],
    run_id: str,
    *,
    redact: bool = True,
    strict: bool = False,
    not_started: int = 0,
) -> Iterator[tuple[str, str]]:
    """Each file's path within the run's folder, and its text. `summary.json` comes last."""
    hide: Callable[[Any], Any] = masked if redact else lambda value: value
    results = []
    for attempt, folder in zip(attempts, _folders(attempts), strict=True):
        results.append(hide(_result(attempt, strict)) | {"artifactsDir": folder})
        yield f"{folder}/result.json", json_text(results[-1])
        for name, text in _attempt_files(attempt, hide, redact):
            yield f"{folder}/{name}", text
    yield (
        "summary.json",
        json_text({"runId": run_id, **_summary(attempts, strict, not_started), "results": results}),
    )


def o11y(log: SessionLog, duration_s: float) -> Json:
    """What `o11y.json` holds, and validation tests find under `o11y` in `__niceeval__/results.json`."""
    return {**observations(normalise(log)), "durationMs": _ms(duration_s), **_spent(log.usage)}


def json_text(value: Any) -> str:
    """A JSON file's text, indented."""
    return json.dumps(json.loads(dump_json(value)), indent=2, ensure_ascii=False) + "\n"


def safe_name(name: str) -> str:
    """One part of a path: never hidden, never `..`, never too long, and never the name of a result file."""
    safe = re.sub(r"[^A-Za-z0-9_.@-]|\A\.|\.(?=(?:jsonl?|txt)\Z)", "_", name, flags=re.ASCII | re.I) or "_"
    if len(safe) > _NAME_CHARS_MAX:
        return f"{safe[: _NAME_CHARS_MAX - 9]}-{hashlib.sha256(ascii(name).encode()).hexdigest()[:8]}"
    return safe


def subagent_folder(session: str) -> str:
    """Where a subagent's files are, below its parent's."""
    return f"{SUBAGENTS}/{safe_name(session)}"


def _folders(attempts: Sequence[Attempt]) -> Iterator[str]:
    times = Counter(attempt.id for attempt in attempts)
    taken: set[str] = set()
    for attempt in attempts:
        parts = attempt.id.split("/", _PATH_DEPTH_MAX)
        if times[attempt.id] > 1:
            parts += [attempt.agent, attempt.model or "default", f"a{attempt.number}"]
        folder = wanted = "/".join(map(safe_name, parts))
        copy = 1
        while folder.lower() in taken:  # Some file systems ignore case.
            copy += 1
            folder = f"{wanted}-{copy}"
        taken.add(folder.lower())
        yield folder


def _attempt_files(attempt: Attempt, hide: Callable[[Any], Any], redact: bool) -> Iterator[tuple[str, str]]:
    log = attempt.log
    yield from _log_files(log, _stream(attempt), hide, redact, has_workspace=attempt.has_workspace)
    yield "trace.json", json_text(hide(spans(log)))
    yield "o11y.json", json_text(hide(o11y(log, attempt.duration_s)))
    if attempt.test_output is not None:
        yield "test-output.txt", hide(attempt.test_output)
    if attempt.source:
        source = masked_file(attempt.file, attempt.source) if redact else attempt.source
        yield "sources.json", json_text([{"path": attempt.file, "content": source}])


def _changes(diff: Diff, redact: bool) -> Json:
    """Masking can make a changed line look unchanged, so a masked file's counts are kept beside it."""
    after, before = (
        {path: masked_file(path, text) if redact else text for path, text in files.items()}
        for files in (diff.changed, diff.before)
    )
    counts = {
        path: dict(zip(("added", "removed"), diff.line_counts(path), strict=True))
        for path in (*diff.changed, *diff.deleted)
        if (after.get(path), before.get(path)) != (diff.changed.get(path), diff.before.get(path))
    }
    files: Json = {"generatedFiles": after, "deletedFiles": diff.deleted, "originalFiles": before}
    return files | ({"lineCounts": counts} if counts else {})


def _stream(attempt: Attempt) -> list[Json]:
    places = {seq: {"file": attempt.file, "line": line} for seq, line in attempt.sent_at.items()}
    return normalise(attempt.log, places)


def _fits_code_view(stream: Sequence[Json]) -> bool:
    """Given the source, niceeval's viewers show only those messages that have a line to themselves."""
    lines = [event.get("loc", {}).get("line") for event in stream if event.get("role") == "user"]
    return None not in lines and len(set(lines)) == len(lines)


def _log_files(
    log: SessionLog,
    stream: list[Json],
    hide: Callable[[Any], Any],
    redact: bool,
    *,
    has_workspace: bool = False,
) -> Iterator[tuple[str, str]]:
    stream, diff = hide(stream), workspace_diff(log)
    stored = map(with_masked_files, log.events) if redact else log.events
    yield "events.json", json_text(stream)
    yield "events.jsonl", _json_lines(stream)
    yield "transcript.jsonl", _json_lines(hide(event_to_json(event)) for event in stored)
    if has_workspace or diff.changed or diff.deleted:
        yield "diff.json", json_text(_changes(diff, redact))
    for session, child in log.children.items():
        for name, text in _log_files(child, normalise(child), hide, redact):
            yield f"{subagent_folder(session)}/{name}", text


def _result(attempt: Attempt, strict: bool) -> Json:
    verdict, events, stream = attempt.verdict, attempt.log.events, _stream(attempt)
    # The classic viewers know no `scored`, and the page has no `errored`, so each gets its own key.
    outcome = ("failed" if strict else "passed") if verdict == "scored" else verdict
    model_id = attempt.log.model if attempt.log.is_configured else ""
    optional = {
        "model": attempt.model,
        "modelId": model_id if model_id != attempt.model else "",
        "description": attempt.description,
        "row": attempt.row,
        "rowKey": attempt.row_key,
        "recorded": attempt.recorded_at is not None,
        "startupMs": _ms(attempt.startup_s),
        "unpricedModels": attempt.log.unpriced_models,
        "usageIncomplete": attempt.log.is_usage_incomplete,
        # Once any result has one, the front page of niceeval's viewers leaves out those that have none.
        "experimentId": f"{attempt.experiment or 'evals'}/{attempt.agent}/{attempt.model}",
        "error": attempt.error,
        "skipReason": attempt.skip_reason,
    }
    result = {
        "id": attempt.id,
        "agent": attempt.agent,
        **{key: value for key, value in optional.items() if value},
        "attempt": attempt.number,
        "outcome": outcome,
        "verdict": "failed" if verdict == "errored" else verdict,
        "startedAt": _iso(attempt.started_at),
        "durationMs": _ms(attempt.duration_s),
        "assertions": [_assertion(assertion, attempt.file) for assertion in attempt.assertions],
        **_spent(attempt.log.usage),
        "hasEvents": bool(stream),
        "hasTrace": any(event.type == "run_start" for event in events),
        "hasSources": bool(attempt.source) and _fits_code_view(stream),
    }
    if events:
        result |= {"session": attempt.log.session, "fingerprint": fingerprint(attempt.log)}
    return result


def fingerprint(log: SessionLog) -> str:
    """Names a log by its last event. A session id that is used again gives other names."""
    last = log.history[-1]
    return hashlib.sha256(f"{log.session} {last.seq} {last.time!r}".encode()).hexdigest()[:32]


def _assertion(assertion: Assertion, file: str) -> Json:
    optional = {
        "threshold": assertion.threshold,
        "detail": assertion.detail or None,
        "loc": {"file": file, "line": assertion.line} if assertion.line else None,
    }
    return {
        "name": assertion.name,
        "severity": assertion.severity,
        "score": assertion.score,
        "passed": assertion.passed,
        **{key: value for key, value in optional.items() if value is not None},
    }


def _summary(attempts: Sequence[Attempt], strict: bool, not_started: int) -> Json:
    """A recording is dated when it was made, and lasts as long as its sessions did together."""
    began = min(attempt.recorded_at or attempt.started_at for attempt in attempts)
    ended = max(attempt.recorded_at or attempt.ended_at for attempt in attempts)
    recorded = [attempt.duration_s for attempt in attempts if attempt.recorded_at]
    counts = Counter(attempt.verdict for attempt in attempts)
    summary: Json = {
        "agent": ", ".join(dict.fromkeys(attempt.agent for attempt in attempts)),
        "startedAt": _iso(began),
        "completedAt": _iso(ended),
        **{str(verdict): counts[verdict] for verdict in VERDICTS},
        "durationMs": _ms(sum(recorded) if recorded else ended - began),
        **_spent(sum((attempt.log.usage for attempt in attempts), NO_USAGE)),
    }
    optional = {
        "model": ", ".join(dict.fromkeys(attempt.model for attempt in attempts if attempt.model)),
        "unpricedModels": list(dict.fromkeys(model for it in attempts for model in it.log.unpriced_models)),
        "strict": strict,
        "notStarted": not_started,
    }
    summary |= {key: value for key, value in optional.items() if value}
    if repeats(attempts):
        summary["cells"] = [_cell(cell) for cell in cells(attempts, strict=strict)]
    return summary


def _cell(cell: Cell) -> Json:
    return {
        "evalId": cell.eval_id,
        "agent": cell.agent,
        "model": cell.model,
        "k": cell.k,
        "passed": cell.passed,
        "passRate": round(cell.passed / cell.k, 4),
        "passRateInterval": [round(end, 4) for end in cell.tally.interval],
        "meanDurationMs": _ms(cell.mean_duration_s),
        "meanTokens": round(cell.mean_tokens),
        **({} if cell.mean_cost_usd is None else {"meanCostUSD": round(cell.mean_cost_usd, 8)}),
    }


def _spent(usage: Usage) -> Json:
    tokens = {"inputTokens": usage.input_tokens, "outputTokens": usage.output_tokens}
    cached = {"cacheReadTokens": usage.cache_read_tokens, "cacheWriteTokens": usage.cache_write_tokens}
    spent: Json = {"usage": tokens | {key: count for key, count in cached.items() if count}}
    return spent if usage.cost_usd is None else spent | {"estimatedCostUSD": round(usage.cost_usd, 8)}


def _json_lines(values: Iterable[Any]) -> str:
    return "".join(dump_json(value).translate(_LINE_SEPARATORS) + "\n" for value in values)


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _ms(seconds: float) -> int:
    return max(round(seconds * 1000), 0)
