"""An event of every type, with every field set, for testing whatever stores or carries events."""

from perdure.kernel import events as e
from perdure.kernel.types import messages
from perdure.kernel.types.model import ToolSpec
from perdure.kernel.types.remote import RemoteToolSpec
from perdure.kernel.types.requirements import Escalation, Requirement, Voter
from perdure.kernel.types.users import User
from perdure.kernel.types.view import Entry, Splice

AWKWARD_TEXTS = (
    "",
    "a\0b",
    "\ufeffstarts with a byte-order mark\r\n",
    "naïve 日本語 \U0001f600 \u202e e\u0301 \uffff",
    "'); drop table events; -- \\ \" %s $1 {0}",
    '{"n":3,"id":9007199254740993,"z\\u0000":1.0,"a":"NaN"}',
    "\x1b[31m\x7f\t ",
)
"""Text that must come back from a log exactly as it went in."""

_ARGUMENTS = '{"order":9007199254740993,"amount":3}'
_IMAGE = messages.ImageBlock("image/png", b"\x89PNG\r\n\x1a\n\0\xff")
_DOCUMENT = messages.DocumentBlock("a.pdf", b"%PDF-1.7\0\xff", "application/pdf", "attachments/1-a.pdf")
_USAGE = messages.Usage(1200, 34, 1000, 100, 0.0042)
_TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
_RESULT = messages.Message("tool", (messages.ToolResultBlock("c1", "No such order.", True, (_IMAGE,)),))
_NEEDS = (
    Requirement("big", ("finance",), 2, (Escalation(0.5, ("board",)),), 1, (Voter("ann", ("finance",)),)),
)
_BUDGET = e.SharedBudget("daily", "user", "2026-01-31", 90_000, 2.5)
_SPLICES = (Splice(1, 3, (Entry(_RESULT, "tool", 4, 9, "archive-4"),)),)
_REPLY = messages.Message.assistant(
    messages.ThinkingBlock("It is within the limit.", "c2lnbmVk", "anthropic"),
    messages.OpaqueBlock("openai-responses", '{"encrypted_content":"gAAA"}'),
    "I will refund it.",
    messages.ToolCall("refund", _ARGUMENTS, "c1", "call_0"),
)

SAMPLE_EVENTS: tuple[e.StoredEvent, ...] = (
    e.SessionCreated(
        "support",
        ("root",),
        ("triage",),
        "c7",
        "{}",
        user=User("42", "https://id.example.com", ("gold",)),
        context='{"plan":"pro"}',
        labels=("team=a",),
        title="A refund",
        command_id="k1",
        by="admin",
    ),
    e.Configured("openai:gpt-6.2-sol", "native", "Be brief.", (ToolSpec("refund", "Pay back.", "{}"),), "d1"),
    e.Reconfigured("billing", "local", 100_000, 0.0, command_id="k2", by="admin"),
    e.RunStart(1, _TRACE, '{"type":"object"}', command_id="k3", by="admin"),
    e.MessageEvent(
        messages.Message.user("Refund this.", _IMAGE, _DOCUMENT), "user", command_id="k3", by="admin"
    ),
    e.TurnStart(1, _TRACE),
    e.ModelCallStart(2),
    e.ModelCallEnd(_USAGE, "tool_calls", "openai:gpt-6-luna", "overloaded", 1100),
    e.MessageEvent(_REPLY, interrupted=True),
    e.Repair("not JSON", "Reply in JSON."),
    e.ToolUse("c1", "refund", _ARGUMENTS),
    e.PermissionDecision("c1", "ask", "refunds", "It moves money.", dry_run=True),
    e.ApprovalRequest(
        "s.1",
        "c1",
        "refund",
        _ARGUMENTS,
        "d2",
        "refunds",
        "It moves money.",
        "I will.",
        2e9,
        fingerprint="f1",
        rules=(e.MatchedRule("refunds", "It moves money."),),
        note="It has changed.",
        requirements=_NEEDS,
        started_by="bo",
    ),
    e.Vote("s.1", "c1", ("finance",), _NEEDS, command_id="k20", by="ann"),
    e.Escalated("s.1", "c1", "big", ("board",), _NEEDS),
    e.ApprovalResolved(
        "s.1",
        "c1",
        "allow",
        "Less.",
        '{"amount":2}',
        "call",
        "{}",
        ("board",),
        _NEEDS,
        command_id="k4",
        by="admin",
    ),
    e.ToolCallStart("c1", retry_safe=True),
    e.InputRequest(
        "s.2",
        "Did it?",
        "unknown_outcome",
        ("yes", ""),
        "c1",
        "refund",
        _ARGUMENTS,
        2e9,
        "k",
        "f1",
        True,
        _NEEDS,
        "bo",
        _BUDGET,
    ),
    e.InputResolved("s.2", "allow", "yes", "c1", ("board",), _NEEDS, command_id="k5", by="admin"),
    e.WorkspaceChanged(
        (e.FileChange("a", b"\0", True, True, "b", False),), True, True, command_id="k6", by="admin"
    ),
    e.BackgroundStarted("t1", "build", "detached", "shell", "{}", "c1", True, command_id="k7", by="admin"),
    e.BackgroundCompleted("t1", "build", "2 of 3", "partial", dropped=12),
    e.SubagentStarted("c1", "child", "researcher", "Look it up.", _TRACE, "f1"),
    e.SubagentCompleted("c1", "child", "stop", "Found.", _USAGE, command_id="k8", by="child"),
    e.ToolResult("c1", "refund", "Interrupted.", "unknown", (_IMAGE,)),
    e.StepStarted("c1", "charge", True, "d3", "f1"),
    e.StepEnded("c1", "charge", '{"id":7}', "Declined.", "CardError", command_id="k17", by="admin"),
    e.CallbackCreated("b1", "c1", "shipped"),
    e.ClientToolsDeclared(
        (RemoteToolSpec("locate", "Find the user.", "{}", 30.0, True, True, "2", ("path",), ("line",)),),
        command_id="k30",
        by="ann",
    ),
    e.CallOffered("o1", "c1", "refund", _ARGUMENTS, "billing", "d2", True, 600.0, 2e9, "key", _TRACE),
    e.CallClaimed("o1", "c1", "claim", "worker-1", True, command_id="k31", by="billing"),
    e.OfferClosed("o1", "c1", "returned", "No.", "failed", (_IMAGE,), True, command_id="k32", by="billing"),
    e.WaitStarted("w1", "c1", "signal", "rating", "rated:7", 2e9, True, "f1"),
    e.SignalReceived("rated:7", '{"stars":5}', True, "c1", command_id="k18", by="admin"),
    e.WaitEnded("w1", "c1", "signalled", 25),
    e.SignalDelivered(25),
    e.ClockMoved(3600.5, command_id="k19", by="admin"),
    e.TurnEnd(1),
    e.Steer(messages.Message.user("And the next one."), "follow_up", command_id="k9", by="admin"),
    e.CompactionRequested("Keep the order numbers.", command_id="k10", by="admin"),
    e.Compaction(_SPLICES, "requested", 4, 9, 9000, 700, _USAGE, "", "openai:gpt-6-luna"),
    e.ContextStatus(2, 700, 8000),
    e.Diagnostic("The prompt was cut short.", "truncated", "warning", command_id="k11", by="admin"),
    e.Custom("plan", '["refund"]'),
    e.CancelRequested("t1", "Too slow.", command_id="k12", by="admin"),
    e.ErrorEvent("Too many requests.", "ProviderError", 429, command_id="k13", by="admin"),
    e.RunStopping("error"),
    e.Done("error", "I will refund it.", _USAGE, "Too many requests.", 1, True),
    e.ParentNotified(),
    e.Hidden(5, withdrawn=True, command_id="k14", by="admin"),
    e.Rewound(5, _SPLICES, "notes", command_id="k15", by="admin"),
    e.Feedback(9, -0.5, "It was the wrong order.", command_id="k30", by="admin"),
    e.BudgetRaised(_BUDGET, 200_000, 4.5, command_id="k31", by="admin"),
    e.UnknownEvent(informational=True, body=b"\xfa\x3e\x05\x0a\x03new"),
    e.Forked("source", 38, command_id="k16", by="admin"),
)
"""Unnumbered and undated. They tell no story, so they are for storing and not for folding."""
