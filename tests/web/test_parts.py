"""What the console and the viewer both draw."""

from hypothesis import given, strategies as st

from perdure.kernel import events as e
from perdure.kernel.types.messages import ImageBlock, Message, ThinkingBlock, Usage
from perdure.web.diffs import compare
from perdure.web.outlines import outline
from perdure.web.rendering import moment
from perdure.web.text import as_json, exact, markdown, terminal
from perdure.web.waterfall import Span, Waterfall, totals
from perdure.wire import event_to_json
from tests.web.samples import MARKDOWN, MARKUP

_LINES = st.lists(st.sampled_from(["a", "b", "", "a\rb", "a\u2028b"]), max_size=30)


@given(_LINES, _LINES)
def test_a_diff_shows_every_change(old, new):
    diff = compare("file", "".join(f"{line}\n" for line in old), "".join(f"{line}\n" for line in new))
    removed = {line.old for line in diff.lines if line.kind == "removed"}
    patched = [text for number, text in enumerate(old, 1) if number not in removed]
    for line in diff.lines:
        if line.kind == "added":
            patched.insert(line.new - 1, line.text)
    assert patched == new


def test_a_diff_points_at_what_differs_within_a_line():
    removed, added = compare("file", "total = price\n", "total += price\n").lines
    assert [line.text[slice(*line.differs)] for line in (removed, added)] == ["", "+"]
    words = compare("file", "debug = true\n", "debug = false\n").lines
    assert [line.text[slice(*line.differs)] for line in words] == ["true", "false"]
    assert "newline is removed" in compare("file", "a\n", "a").note


def test_markdown_makes_no_element_of_the_writer_s_choosing():
    page = markdown(f"{MARKUP}\n\n{MARKDOWN}\n\n| a |\n|--:|\n| [docs](https://example.org) |")
    assert not any(sign in page for sign in ("<img", "<script", "<b ", 'href="javascript', "style="))
    assert "<strong>strong</strong>" in page and 'href="https://example.org" rel="noopener' in page


def test_invisible_characters_are_shown_and_survive_an_edit():
    assert exact("a\u202e<") == 'a<mark class="invisible">⟨U+202E⟩</mark>&lt;'
    assert as_json("é\u200b\U000e0041") == '"é\\u200b\\udb40\\udc41"'


def test_an_event_s_outline_holds_only_what_a_person_can_read():
    files = e.FileChange("a.txt", b"one"), e.FileChange("b", deleted=True), e.FileChange("c", recorded=False)
    photo = Message.user("Look.", ImageBlock("image/png", b"PNG"))
    outlines = {
        "a.txt · b (deleted) · c (not recorded)": e.WorkspaceChanged(files),
        "user · Look. · image/png · by ann": e.MessageEvent(photo, "user", by="ann"),
        "assistant · Hm.": e.MessageEvent(Message.assistant(ThinkingBlock("Hm.", "c2lnbmVk", "p:m"))),
        "1,200 tokens in, 3 out · stop": e.ModelCallEnd(Usage(1200, 3), "stop", estimated_tokens=9),
    }
    assert [outline(event_to_json(event)) for event in outlines.values()] == list(outlines)


def test_command_output_keeps_its_colours_and_no_code_can_hide_text():
    printed = "\x1b[1;32mok\x1b[0m \x1b[8m<b>\x1b[2K\x1b[38;5;31m9%\r100%\x1b]0;title"
    assert terminal(printed) == (
        '<span class="good">ok</span> &lt;b&gt;9%\n100%<mark class="invisible">⟨U+001B⟩</mark>]0;title'
    )


def test_timing_totals_count_calls_side_by_side_once():
    spans = (
        Span("model", "model", 0, 1),
        Span("a", "tool", 1, 4),
        Span("b", "tool", 2, 3),
        Span("c", "tool", 3, 5),
    )
    assert totals([Waterfall("Turn 1", spans)]) == {"Total": 5, "Model": 1, "Tools": 4}


def test_a_deadline_beyond_any_date_is_still_drawn():
    assert {moment(unix_s) for unix_s in (1e12, 1e18, float("inf"))} == {"in the far future"}
