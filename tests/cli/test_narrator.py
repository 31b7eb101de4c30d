"""The transcript on a terminal."""

from perdure.cli.display.transcript import Narrator, PlainScreen
from perdure.kernel import Message, events as e
from tests.client.test_transcript import calling, log, turn


def test_it_tells_of_an_edit_a_second_start_and_when_a_steer_was_read(capsys):
    narrator = Narrator(PlainScreen(replies_only=False))
    for event in log(
        *calling(),
        e.ApprovalRequest("r1", "c1", "refund", '{"amount": 300}'),
        e.ApprovalResolved("r1", "c1", "allow", arguments='{"amount": 3}', by="ann"),
        e.Steer(Message.user("Hurry"), by="bob"),
        e.ToolCallStart("c1", retry_safe=True),
        e.ToolCallStart("c1", retry_safe=True),
        e.StepEnded("c1", "reserve", "null"),
        e.StepEnded("c1", "pay", "7"),
        e.ToolResult("c1", "refund", "\x1b[32mok\x1b[0m"),
        e.TurnEnd(1),
        *turn("Done."),
    ):
        narrator.show(event)
    assert capsys.readouterr().out.splitlines()[1:] == [
        '→ refund {"amount": 300}',
        'r1 was allowed by ann. It runs with {"amount": 3}',
        "bob (queued as #9) › Hurry",
        "↻ Running refund again, attempt 2.",
        "  Step reserve is done.",
        "  Step pay: 7",
        "← ok",
        "The model is given message #9.",
        "Done.",
    ]
