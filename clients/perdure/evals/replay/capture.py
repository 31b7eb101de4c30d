"""A real session as the source of an eval that replays it."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from perdure.client import Client, transcript as t
from perdure.evals.errors import EvalError
from perdure.evals.logs import SessionLog
from perdure.evals.replay.lineage import as_it_stands
from perdure.evals.replay.recording import as_they_came, is_cut_off, steps_of
from perdure.evals.reports.artifacts import safe_name
from perdure.evals.reports.masking import masked, with_masked_documents
from perdure.evals.stream import Json, parsed_input
from perdure.kernel import events as e
from perdure.kernel.internal import HISTORY_IMPORTED

_WIDTH = 100
_EXPIRED = "nobody approved this call before its deadline."  # The model then reads what it did at the time.
_SOURCE = '''\
"""Captured from a real session. No real tool runs in this eval.

`perdure eval run` replays it with the recorded model, and `perdure eval run --live` with the agent's own.
{cut}"""

{imports}from perdure.evals import Eval, define_eval
{more_imports}

@define_eval(agent={agent}, description={description}{about})
async def replay(t: Eval) -> None:
    t.replay(RECORDING)
{actions}

{assertions}


RECORDING = {recording}
'''


async def capture_session(client: Client, session: str, *, redact: bool = True) -> str:
    """The text of an `.eval.py` file that replays the session's finished runs, less any rewound away."""
    return eval_source(session, await client.log(session), redact=redact)


def eval_file_name(session: str) -> str:
    return f"{safe_name(session)}.eval.py"


def eval_source(session: str, history: Sequence[e.StoredEvent], *, redact: bool = True) -> str:
    hide: Callable[[Any], Any] = masked if redact else lambda value: value
    if any(isinstance(event, e.Diagnostic) and event.code == HISTORY_IMPORTED for event in history):
        raise EvalError(f"Session {session} began with an imported history, which a replay cannot repeat.")
    events, cut = _replayable(history)
    steps = hide(steps_of([*map(with_masked_documents, events)] if redact else events))
    inputs = [step for step in steps if "user" in step or "signal" in step]
    if not inputs or inputs[0] is not steps[0]:
        raise EvalError(f"Session {session} has no finished run to capture{cut and f' before {cut}'}.")
    keys = {"DocumentBlock": "documents", "ImageBlock": "images"}
    blocks = ", ".join(block for block, key in keys.items() if any(key in step for step in inputs))
    log, about = SessionLog(session, events), ""
    if isinstance(created := history[0], e.SessionCreated):  # Rules may judge a call by these.
        if user := created.user:
            about += f", user=User({_flat(user.id)}, {_flat(user.issuer)}, {user.groups!r})"
            blocks += ", " * bool(blocks) + "User"
        if created.context:
            about += f", context={_literal(hide(json.loads(created.context)))}"
    return _SOURCE.format(
        cut=cut and f"It stops before {cut}.\n",
        imports="from base64 import b64decode\n\n" * ("Block" in blocks),
        about=about,
        more_imports=blocks and f"from perdure.kernel import {blocks}\n",
        agent=_literal(log.agent),
        description=_literal(f"Replays session {session}"),
        actions="\n".join(f"    await t.{action}" for action in _actions(events, iter(inputs), hide)),
        assertions="\n".join(f"    t.{assertion}" for assertion in _assertions(steps, log)),
        recording=_literal(steps),
    )


def _replayable(history: Sequence[e.StoredEvent]) -> tuple[Sequence[e.StoredEvent], str]:
    """The runs that have ended, up to the first event that no replay can repeat, and what that event is."""
    events, end, run_is_open = as_it_stands(history), 0, False
    for index, event in enumerate(events):
        match event:
            case e.RunStart():
                run_is_open = True
            case e.Done() | e.Forked():
                end, run_is_open = index + 1, False
            case e.Hidden(withdrawn=False):
                return events[:end], f"event {event.seq}, which hid a message"
            case e.Reconfigured(agent=agent) if agent and any(it.type == "message" for it in events[:end]):
                return events[:end], f"event {event.seq}, which changed the agent"
    return events[:end], "the run that is still open" if run_is_open and end else ""


def _actions(
    events: Sequence[e.StoredEvent], inputs: Iterator[Json], hide: Callable[[Any], Any]
) -> Iterator[str]:
    """What people did, in order. Steers are in the recording, which knows just when they came."""
    pending: list[t.Request] = []
    edits: dict[str, str] = {}  # By call. A replay has no quorum, so one answer brings the last edit along.
    interrupted = withdrawn = always = False
    for entry in as_they_came(events):
        match entry:
            case t.Said(origin="user" | "agent", mode="") | t.Note(e.SignalDelivered()):
                yield _send(next(inputs))
            case t.Request(
                e.ApprovalRequest() | e.InputRequest(kind="question"), t.Call(reply=t.Said()) as call
            ):
                pending += [] if is_cut_off(call) else [entry]
            case t.Answer(event=answer, request=t.Request() as request) if request in pending:
                rivals = [it for it in pending if it.event.tool == request.event.tool]
                pending.remove(request)
                if answer.decision == "withdrawn":
                    withdrawn = True
                elif answer.decision == "edited":
                    edits[answer.call_id] = entry.edit
                else:
                    if isinstance(answer, e.ApprovalResolved) and answer.call_id in edits:
                        answer = replace(answer, arguments=answer.arguments or edits.pop(answer.call_id))
                    always |= isinstance(answer, e.ApprovalResolved) and bool(answer.always)
                    yield _answer(request.event, answer, hide, by_input=len(rivals) > 1)
            case t.Said(mode="interrupt"):
                interrupted = True
            case t.Note(e.Done() | e.Forked() as end):
                if withdrawn:
                    yield "cancel()"
                if always and isinstance(end, e.Forked):
                    always = False
                    yield 'rewind()  # A fork or a rewind here ended "always allow".'
                if interrupted:
                    yield _send(next(inputs))
                interrupted = withdrawn = False


def _send(step: Json) -> str:
    if "signal" in step:
        return f"signal({_literal(step['signal'])}, {_literal(step['data'], 4)}, wake=True)"
    images = [
        f"ImageBlock({_literal(image['media_type'])}, b64decode({_literal(image['base64'])}))"
        for image in step.get("images", ())
    ]
    documents = [
        f"DocumentBlock({_literal(it['name'])}, b64decode({_literal(it['base64'])}), "
        f"{_literal(it['media_type'])})"
        for it in step.get("documents", ())
    ]
    return f"send({', '.join([_literal(step['user'], 4), *images, *documents])})"


def _answer(request: e.Request, answer: e.Resolved, hide: Callable[[Any], Any], *, by_input: bool) -> str:
    options: Json = {}
    if by_input:
        options["where"] = request.input if isinstance(request, e.ApprovalRequest) else request.prompt
    if answer.decision != "allow":
        reason = answer.reason if isinstance(answer, e.ApprovalResolved) else answer.text
        verb, first = "deny", request.tool
        options["reason"] = _EXPIRED if answer.decision == "expired" else reason
    elif isinstance(answer, e.ApprovalResolved):
        verb, first = "approve", request.tool
        options |= {"input": answer.arguments and parsed_input(answer.arguments), "always": answer.always}
    else:
        verb, first = "answer", hide(answer.text)
    named = [f"{name}={_literal(hide(value), 4)}" for name, value in options.items() if value]
    return f"{verb}({', '.join([_literal(first, 4), *named])})"


def _assertions(steps: Sequence[Json], log: SessionLog) -> Iterator[str]:
    is_answered = log.done.reason == "stop" if log.done else steps[-1].keys() == {"model"}
    if is_answered:
        yield "succeeded()"
    calls = [call for step in steps for call in step.get("calls", ())]
    for tool, count in Counter(call["tool"] for call in calls).items():
        yield f"called_tool({_literal(tool)}, count={count})"
    if not calls:
        yield "used_no_tools()"
    elif all(call.get("status") in (None, "denied") for call in calls):
        yield "no_failed_actions()"


def _literal(value: Any, indent: int = 0) -> str:
    """A JSON value as Python. A long one has an item a line, and long text a line a line."""
    if len(flat := _flat(value)) + indent <= _WIDTH - 20:
        return flat
    if isinstance(value, dict):
        ends, lines = "{}", [f"{_flat(key)}: {_literal(item, indent + 4)}," for key, item in value.items()]
    elif isinstance(value, list):
        ends, lines = "[]", [f"{_literal(item, indent + 4)}," for item in value]
    elif isinstance(value, str) and len(parts := value.splitlines(keepends=True)) > 1:
        ends, lines = "()", [*map(_flat, parts)]
    else:
        return flat
    return "".join(
        [ends[0], *(f"\n{' ' * (indent + 4)}{line}" for line in lines), f"\n{' ' * indent}", ends[1]]
    )


def _flat(value: Any) -> str:
    match value:
        case dict():
            return "{" + ", ".join(f"{_flat(key)}: {_flat(item)}" for key, item in value.items()) + "}"
        case list():
            return "[" + ", ".join(map(_flat, value)) + "]"
        case str() if value.isprintable():
            return json.dumps(value, ensure_ascii=False)
        case str():  # `repr` also escapes what would hide or reorder code on a screen.
            return repr(value) if '"' in value or "'" in value else f'"{repr(value)[1:-1]}"'
    return repr(value)
