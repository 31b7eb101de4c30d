"""The Python client of a perdure daemon. It yields the kernel's own events.

async with Client() as client:
    async for event in client.run("hello"):
        print(event)
"""

from perdure.client.choices import Choices, choices_for
from perdure.client.client import Client
from perdure.client.commands import Arguments, IfBusy
from perdure.client.conversation import Conversation
from perdure.client.desk.decisions import Decision, RecordedEscalation, RecordedVote
from perdure.client.errors import ClientError, LostEventsError, UnauthenticatedError, UnreachableError
from perdure.client.invisible import reveal
from perdure.client.records import (
    AgentInfo,
    Catalog,
    ClosedRequest,
    CommandResult,
    Completion,
    Fork,
    InboxChange,
    Inputs,
    LogPage,
    NewToken,
    Page,
    PendingRequest,
    Receipt,
    Rewind,
    RunResult,
    SentInput,
    Session,
    SessionChanges,
    SessionState,
    SignIn,
    StartedTask,
    Task,
    TaskUpdate,
    Token,
)
from perdure.client.streams import EventStream, OnNested
from perdure.client.sync import SyncClient
from perdure.client.transcript import Transcript
from perdure.kernel import RefusedError

__all__ = [
    "AgentInfo",
    "Arguments",
    "Catalog",
    "Choices",
    "Client",
    "ClientError",
    "ClosedRequest",
    "CommandResult",
    "Completion",
    "Conversation",
    "Decision",
    "EventStream",
    "Fork",
    "IfBusy",
    "InboxChange",
    "Inputs",
    "LogPage",
    "LostEventsError",
    "NewToken",
    "OnNested",
    "Page",
    "PendingRequest",
    "Receipt",
    "RecordedEscalation",
    "RecordedVote",
    "RefusedError",
    "Rewind",
    "RunResult",
    "SentInput",
    "Session",
    "SessionChanges",
    "SessionState",
    "SignIn",
    "StartedTask",
    "SyncClient",
    "Task",
    "TaskUpdate",
    "Token",
    "Transcript",
    "UnauthenticatedError",
    "UnreachableError",
    "choices_for",
    "reveal",
]
