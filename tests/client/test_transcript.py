"""The transcript tells the log's story: checked against the kernel's own fold, on simulated sessions."""

from dataclasses import replace

import pytest

from perdure.client import Transcript, transcript as t
from perdure.evals.logs import SessionLog
from perdure.evals.stream import normalise
from perdure.kernel import Escalation, Message, Requirement, State, ToolCall, Voter, events as e
from perdure.kernel.internal import apply
from tests.simulation.run import simulate


def log(*events, first=1):
    return [replace(event, seq=seq, time=float(seq)) for seq, event in enumerate(events, first)]


def user(text):
    return e.MessageEvent(Message.user(text), "user", by="ann")


def turn(text, *during):
    reply = e.MessageEvent(Message.assistant(text))
    return e.TurnStart(1), e.ModelCallStart(), *during, reply, e.TurnEnd(1)


def calling(arguments='{"amount": 300}'):
    reply = e.MessageEvent(Message.assistant(ToolCall("refund", arguments, "c1")))
    return (
        e.RunStart(1),
        user("Go"),
        e.TurnStart(1),
        e.ModelCallStart(),
        reply,
        e.ToolUse("c1", "refund", arguments),
    )


def said(transcript):
    return [(it.message.text, it.standing) for it in transcript if isinstance(it, t.Said)]


def only(kind, transcript):
    [entry] = [it for it in transcript if type(it) is kind]
    return entry


@pytest.fixture(scope="module")
def simulated():
    return [events for seed in range(40) for events in simulate(seed).logs.values()]


def test_input_joins_and_waits_just_as_in_the_kernel(simulated):
    modes = set()
    for events in simulated:
        state, transcript = State(), Transcript()
        for event in events:
            apply(state, event)
            transcript.add(event)
            assert [it.event.seq for it in transcript.queued] == [it.entry.seq for it in state.queue]
        messages = [it for it in transcript.entries if isinstance(it, t.Said) and it.standing != "withdrawn"]
        seqs = [it.event.seq for it in messages]
        assert seqs == [seq for seq in state.view.source_seqs if seq in seqs]
        assert transcript.usage == state.usage
        modes |= {it.mode for it in messages}
    assert modes == {"", "steer", "follow_up", "interrupt"}


def test_a_page_may_start_anywhere_and_still_has_every_result(simulated):
    for events in simulated[:20]:
        for start in range(0, len(events), 7):
            found = {it.event.seq for it in Transcript(events[start:]) if isinstance(it, t.Result)}
            assert found >= {
                it.seq for it in events[start:] if it.type in ("tool_result", "background_completed")
            }


def test_a_steer_follows_the_reply_that_never_saw_it():
    late, taken_back = e.Steer(Message.user("Wait")), e.Steer(Message.user("Oops"))
    events = log(
        e.RunStart(1), user("Go"), *turn("One", late, taken_back), e.Hidden(6, withdrawn=True), *turn("Two")
    )
    assert said(Transcript(events[:8]))[1:] == [("One", "current"), ("Wait", "queued"), ("Oops", "queued")]
    assert said(Transcript(events))[1:] == [
        ("One", "current"),
        ("Oops", "withdrawn"),
        ("Wait", "current"),
        ("Two", "current"),
    ]
    assert [it["text"] for it in normalise(SessionLog("s", events))] == ["Go", "One", "Wait", "Two"]


def test_a_call_keeps_both_sets_of_arguments_each_attempt_and_who_decided():
    events = log(
        *calling(),
        e.ApprovalRequest("r1", "c1", "refund", '{"amount": 300}'),
        e.ApprovalResolved("r1", "c1", "allow", arguments='{"amount": 3}', by="ann"),
        e.ToolCallStart("c1"),
        e.InputRequest("r2", "Did it run?", "unknown_outcome", call_id="c1"),
        e.InputResolved("r2", "allow", call_id="c1", by="bob"),
        e.ToolCallStart("c1"),
        e.ToolResult("c1", "refund", "Done"),
    )
    call = only(t.Call, Transcript(events))
    assert (call.asked, call.arguments, call.status) == ('{"amount": 300}', '{"amount": 3}', "completed")
    assert [it.answer.event.by for it in call.requests] == ["ann", "bob"]
    assert [it.number for it in call.attempts] == [1, 2]
    assert normalise(SessionLog("s", events))[1]["input"] == {"amount": 3}


def test_a_call_that_resumes_after_its_subagent_ran_once():
    start = e.ToolCallStart("c1", retry_safe=True)
    events = log(*calling(), start, e.SubagentStarted("c1", "child", "clerk", "Look"), start)
    assert len(only(t.Call, Transcript(events)).attempts) == 1


def test_a_fork_closes_a_running_call_as_unknown():
    events = log(*calling(), e.ToolCallStart("c1"), e.Forked("source", 7))
    assert only(t.Call, Transcript(events)).status == "unknown"


def test_a_rewind_undoes_the_hides_and_rewinds_that_it_goes_back_over():
    transcript = Transcript(log(user("a"), user("b"), e.Hidden(1), e.Rewound(1), user("c")))
    assert said(transcript) == [("a", "current"), ("b", "rewound"), ("c", "current")]
    changed = transcript.add(e.Rewound(3, seq=6))
    assert said(changed) == [("a", "hidden"), ("b", "current"), ("c", "rewound")]


def test_a_subagent_s_prompt_is_its_parent_s_even_as_the_first_release_stored_it():
    created = e.SessionCreated("clerk", ("root",), ("boss",))
    events = log(created, replace(user("I checked with finance"), command_id="delegate"))
    for transcript in (Transcript(events), Transcript(events[1:], created=created)):
        assert (only(t.Said, transcript).origin, only(t.Said, transcript).by) == ("agent", "boss")
    assert normalise(SessionLog("s", events))[0]["role"] == "assistant"


def test_a_draft_grows_by_deltas_and_is_dropped_by_the_next_attempt():
    transcript = Transcript(
        [e.TextDelta("Hel", 9, 0), e.TextDelta("lo", 9, 3), e.TextDelta("gap", 9, 8)], keep=1
    )
    dropped, again = transcript.add(e.ModelCallStart(2, seq=10))
    assert (dropped.text, dropped.status, again.status) == ("Hello", "dropped", "open")
    transcript.add(e.Done("aborted", seq=11))
    assert len(transcript.entries) == 1


def test_votes_and_escalations_belong_to_their_request():
    asked = Requirement("big", ("finance",), 2, (Escalation(60, ("managers",)),))
    voted = asked.counting(Voter("ann", ("finance",)))
    escalated = replace(voted, escalated=1)
    met = escalated.counting(Voter("ed", ("managers",)))
    *_, request, vote, escalation, answer = Transcript(
        log(
            *calling(),
            e.ApprovalRequest("r", "c1", "refund", "{}", requirements=(asked,)),
            e.Vote("r", "c1", ("finance",), (voted,), by="ann"),
            e.Escalated("r", "c1", "big", ("managers",), (escalated,)),
            e.ApprovalResolved("r", "c1", "allow", requirements=(met,), by="ed"),
        )
    )
    assert (request.progress, request.requirements) == ([vote, escalation], (met,))
    assert vote.text == "ann approved; it still needs 1 more from finance"
    assert escalation.text == "Escalated to managers; it still needs 1 more from finance or managers"
    assert t.answered_by(answer.event) == "ann and ed"
