"""What a caller with the role `chat` is shown: the conversation, and nothing of how the agent works.

Everything here names what is kept, so a new field, event or response stays hidden until it is added. A
hidden event leaves an empty one in its place, which keeps `seq` without gaps.
"""

from collections.abc import Callable, MutableSequence
from typing import Any, TypeVar

from perdure.server.api.call import CUSTOMER_COMMAND
from perdure.v1 import agents_pb2, events_pb2, runs_pb2, sessions_pb2

_T = TypeVar("_T")

_FAILED = "The agent could not finish. Staff can see why."
_BLOCKS = ("text", "image", "document")
_EVENT_FIELDS = {
    "session_created": ("agent", "user", "title"),
    "forked": ("at_seq",),
    "rewound": ("to_seq",),
    "hidden": ("target_seq", "withdrawn"),
    "run_start": ("run",),
    "steer": ("message", "mode"),
    "cancel_requested": (),
    "turn_start": ("turn",),
    "model_call_start": ("attempt",),
    "model_call_end": ("finish_reason",),
    "message": ("message", "origin", "interrupted"),
    "turn_end": ("turn",),
    "done": ("reason", "text", "run", "typed"),
    "input_request": ("id", "prompt", "kind", "options", "deadline"),
    "input_resolved": ("id", "decision"),
    "feedback": ("target_seq", "score", "comment"),
}
_SESSION_FIELDS = ("id", "agent", "title", "status", "stop_reason", "runs", "created_at", "active_at", "head")


def show_event(event: events_pb2.Event, by: str) -> None:
    """Cut an event down, in place, to what the customer who is credited as `by` may see."""
    kind = event.WhichOneof("kind") or ""
    body: Any = getattr(event, kind, None)
    if kind == "approval_request" or (kind == "input_request" and body.kind != "question"):
        return _note(event, "waiting", "Waiting for a member of staff.")
    if kind == "approval_resolved":
        return _note(event, "answered", "The wait for a member of staff is over.")
    is_notice = kind == "message" and body.origin not in ("user", "model")
    is_staffs = (kind == "cancel_requested" and body.task_id) or (kind == "feedback" and body.by != by)
    if kind not in _EVENT_FIELDS or is_notice or is_staffs:
        _keep(event, "seq", "time")
        event.informational = True
        return None
    is_own = getattr(body, "by", "") == by
    has_failed = kind == "done" and body.error
    _keep(body, *_EVENT_FIELDS[kind], *(("by", "command_id", "client_data", "text") if is_own else ()))
    if is_own:
        body.command_id = body.command_id.removeprefix(CUSTOMER_COMMAND)
    if has_failed:
        body.error = _FAILED
    if kind in ("message", "steer"):
        _retain(body.message.content, lambda block: block.WhichOneof("kind") in _BLOCKS)
    return None


def _note(event: events_pb2.Event, code: str, message: str) -> None:
    _keep(event, "seq", "time")
    event.diagnostic.CopyFrom(events_pb2.Diagnostic(message=message, code=code, level="info"))


def _show_frame(response: Any, by: str) -> None:
    frame = response.frame
    for event in frame.events:
        show_event(event, by)
    if frame.HasField("delta") and not frame.delta.HasField("text_delta"):
        frame.ClearField("delta")
    if frame.HasField("nested"):
        _show_requests(frame.nested, by)
    if frame.HasField("waiting"):
        _keep(frame.waiting, "requests", "has_more")
        _show_requests(frame.waiting, by)


def _show_requests(response: Any, by: str) -> None:
    _retain(response.requests, lambda request: request.event.input_request.kind == "question")
    for request in response.requests:
        _keep(request, "id", "session", "event")
        show_event(request.event, by)


def _show_log(response: sessions_pb2.ReadLogResponse, by: str) -> None:
    for event in response.events:
        show_event(event, by)


def _show_session(response: sessions_pb2.GetSessionResponse, by: str) -> None:
    _keep(response.session, *_SESSION_FIELDS, "user")


def _show_sessions(response: sessions_pb2.ListSessionsResponse, by: str) -> None:
    for session in response.sessions:
        _keep(session, *_SESSION_FIELDS, "user")


def _show_agents(response: agents_pb2.ListAgentsResponse, by: str) -> None:
    _keep(response, "agents", "default_agent")
    for agent in response.agents:
        _keep(agent, "name", "description")


def _show_queued(response: runs_pb2.ListQueuedResponse, by: str) -> None:
    for input in response.inputs:
        input.by = by if input.by == by else ""


def _show_all(response: object, by: str) -> None:
    """It holds nothing but ids and numbers, or its handler has cut it down."""


def _keep(message: Any, *names: str) -> None:
    for field, _ in message.ListFields():
        if field.name not in names:
            message.ClearField(field.name)
    message.DiscardUnknownFields()


def _retain(items: MutableSequence[_T], is_kept: Callable[[_T], bool]) -> None:
    for index in reversed(range(len(items))):
        if not is_kept(items[index]):
            del items[index]


VIEWS: dict[str, Callable[[Any, str], None]] = {
    **dict.fromkeys(("Run", "Watch", "Converse"), _show_frame),
    **dict.fromkeys(("Send", "Steer", "Cancel", "Withdraw", "Answer", "CreateSession"), _show_all),
    **dict.fromkeys(("WhoAmI", "ReadEvent", "GiveFeedback", "ListFiles", "ReadFile"), _show_all),
    **dict.fromkeys(("Rewind", "DeclareClientTools"), _show_all),
    **dict.fromkeys(("Heartbeat", "TakeCalls", "ReturnCall", "ListClientCalls"), _show_all),
    "ListQueued": _show_queued,
    "ListApprovals": _show_requests,
    "ReadLog": _show_log,
    "GetSession": _show_session,
    "ListSessions": _show_sessions,
    "ListAgents": _show_agents,
}
"""The only RPCs that a customer may call, and what cuts each one's responses down."""
