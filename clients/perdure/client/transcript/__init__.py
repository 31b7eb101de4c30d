"""A session's log as a conversation, in the order in which the model saw it. Every frontend renders this."""

from perdure.client.transcript.entries import (
    Answer,
    Attempt,
    Call,
    Entry,
    Feedback,
    ModelCall,
    Note,
    Progress,
    Request,
    Result,
    Said,
    Standing,
    Step,
    Task,
    Wait,
    answered_by,
)
from perdure.client.transcript.projection import Transcript

__all__ = [
    "Answer",
    "Attempt",
    "Call",
    "Entry",
    "Feedback",
    "ModelCall",
    "Note",
    "Progress",
    "Request",
    "Result",
    "Said",
    "Standing",
    "Step",
    "Task",
    "Transcript",
    "Wait",
    "answered_by",
]
