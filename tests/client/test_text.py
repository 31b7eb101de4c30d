"""Making hidden characters visible, and trimming deltas."""

import unicodedata

import pytest
from hypothesis import given, strategies as st

from perdure.client import reveal
from perdure.client.streams import FrameReader
from perdure.kernel import TextDelta, ThinkingDelta
from perdure.v1.runs_pb2 import Frame
from perdure.wire import delta_to_proto


@pytest.mark.parametrize("prose", [False, True])
@pytest.mark.parametrize(
    "char", "\x00\x07\x08\r\x1b\x7f\x9b\xad\u200b\u200d\u202e\u2066\u2028\u3164\U000e0041\ud800"
)
def test_a_hidden_character_is_named(char, prose):
    assert reveal(f"a{char}b", prose=prose) == f"a⟨U+{ord(char):04X}⟩b"


def test_ordinary_text_in_any_script_is_left_alone():
    text = "naïve 日本語 עברית 🙂\n\tdone [bold]"
    assert reveal(text) == text


def test_only_prose_keeps_the_joiners_and_spaces_that_writing_needs():
    text = "👩\u200d💻 ❤\ufe0f\u200d🔥 می\u200cخواهم 10\xa0km"
    assert reveal(text, prose=True) == text
    assert reveal(text).count("⟨") == 5
    assert reveal("🙂\u200d\u200d\u200d", prose=True).count("⟨") == 2


@given(st.text(), st.booleans())
def test_no_control_is_left_but_newline_and_tab(text, prose):
    controls = {char for char in reveal(text, prose=prose) if unicodedata.category(char) in ("Cc", "Cf")}
    assert controls <= set("\n\t\u200c\u200d" if prose else "\n\t")


def test_deltas_are_trimmed_to_what_is_new_in_their_own_attempt():
    reader = FrameReader(0, None)
    sent = [
        TextDelta("ab", 5, 0),
        ThinkingDelta("hm", 5, 0),
        TextDelta("ab", 5, 0),
        TextDelta("ef", 5, 4),
        TextDelta("abcdef", 5, 0),
        TextDelta("again", 9, 0),
    ]
    shown = [item for delta in sent for item in reader.read(Frame(delta=delta_to_proto(delta)))]
    assert shown == [*sent[:2], TextDelta("cdef", 5, 2), sent[-1]]
