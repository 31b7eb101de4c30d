"""The first point at which a replay leaves its recording, as a diff for people."""

import difflib
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from perdure.evals.stream import Json
from perdure.kernel.internal import shorten

_MOMENTS_BEFORE = 3
_LINES_MAX = 30
_LINE_CHARS_MAX = 200


@dataclass(frozen=True, slots=True)
class _Moment:
    step: int
    text: str


def divergence(
    recorded: Sequence[Json], played: Sequence[Json], *, live: bool, ignore: Collection[str]
) -> str:
    """The report, or nothing if they agree. A `live` model may word its replies as it likes."""
    expected, actual = (list(_moments(steps, live, ignore)) for steps in (recorded, played))
    for index, (old, new) in enumerate(zip_longest(expected, actual)):
        if not (old and new and old.text == new.text):
            before = expected[max(index - _MOMENTS_BEFORE, 0) : index]
            return "\n".join(
                [
                    f"The run left the recording at step {(old or new).step} (- recorded, + now):",
                    *(f"  {shorten(moment.text.splitlines()[0], _LINE_CHARS_MAX)}" for moment in before),
                    *_diff(*(moment.text if moment else "(nothing more)" for moment in (old, new))),
                ]
            )
    return ""


def _moments(steps: Sequence[Json], live: bool, ignore: Collection[str]) -> Iterator[_Moment]:
    for number, step in enumerate(steps, 1):
        yield from (_Moment(number, text) for text in _texts(step, live, ignore))


def _texts(step: Json, live: bool, ignore: Collection[str]) -> Iterator[str]:
    match step:
        case {"user": text}:
            yield f"user: {text}"
        case {"signal": topic}:
            yield f"signal on {topic}: {_plain(step.get('data'))}"
        case {"steer": text}:
            yield f"user steers: {text}"
        case {"task": label}:
            yield f"task {label} {step.get('status', 'completed')}"
        case {"end": reason}:
            yield f"the run ends with {reason}" + (f": {step['error']}" if step.get("error") else "")
        case {"model": text}:
            calls = step.get("calls", ())
            if not live and (text or not calls):
                yield f"model: {text}"
            elif not calls:
                yield "model answers"
            if calls:
                yield "\n".join(f"model calls {call['tool']} {_input(call, ignore)}" for call in calls)
            for call in calls:
                yield from _call_texts(call, ignore)


def _call_texts(call: Json, ignore: Collection[str]) -> Iterator[str]:
    if call.get("approval"):
        yield f"{call['tool']} waits for approval"
    for question in call.get("questions", ()):
        yield f"{call['tool']} asks: {question['prompt']}"
    if "result" in call:
        result = "" if "result" in ignore else f": {call['result']}"
        yield f"{call['tool']} {call.get('status', 'completed')}{result}"


def _input(call: Json, ignore: Collection[str]) -> str:
    given = call.get("input", {})
    if isinstance(given, dict):
        given = {name: value for name, value in given.items() if f"input.{name}" not in ignore}
    return _plain(given)


def _plain(value: Any) -> str:
    plain = json.loads(json.dumps(value), parse_float=_number)
    return json.dumps(plain, ensure_ascii=False, sort_keys=True)


def _number(text: str) -> Any:
    """To JSON, 5.0 is 5."""
    return int(value) if (value := float(text)).is_integer() else value


def _diff(old: str, new: str) -> list[str]:
    hunks = list(difflib.unified_diff(old.split("\n"), new.split("\n"), n=1, lineterm=""))[3:]
    # Long lines are cut around the first place where the texts differ.
    same = next((at for at, pair in enumerate(zip(old, new, strict=False)) if len(set(pair)) > 1), None)
    same = min(len(old), len(new)) if same is None else same
    start = max(same - old.rfind("\n", 0, same) - _LINE_CHARS_MAX // 2, 0)
    lines = [
        "  …" if line.startswith("@@") else f"{line[0]} {_window(line[1:], start)}"
        for line in hunks[:_LINES_MAX]
    ]
    return lines + ["  …"] * (len(hunks) > _LINES_MAX)


def _window(line: str, start: int) -> str:
    return shorten(
        f"…{line[start:]}" if len(line) > max(start, _LINE_CHARS_MAX) and start else line, _LINE_CHARS_MAX
    )
