"""Fields made from a schema, and the edits that they amount to."""

from collections import defaultdict

import pytest
from hypothesis import given, strategies as st

from perdure.web.console.argument_fields import FIELDS_MAX, argument_fields, edited_arguments, layout_of

SCHEMA = {
    "$defs": {"Speed": {"enum": ["slow", "fast"], "type": "string"}},
    "properties": {
        "count": {"type": "integer", "minimum": 1, "description": "How many."},
        "price": {"anyOf": [{"type": "number"}, {"type": "string"}]},
        "speed": {"$ref": "#/$defs/Speed"},
        "gift": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "to": {"properties": {"zip": {"type": "string"}}},
        "tags": {"type": "array"},
        "coupon": {"type": "string"},
    },
}
ORDER = {
    "count": 2,
    "price": 9.5,
    "speed": "slow",
    "gift": False,
    "note": "hi",
    "to": {"zip": "0150"},
    "tags": [],
}


def submit(arguments, schema, **typed):
    fields = argument_fields(arguments, schema)
    form = {f"argument-{index}": typed.get(field.path[-1], field.text) for index, field in enumerate(fields)}
    return edited_arguments(arguments, layout_of(fields), defaultdict(str, form))


def test_each_argument_gets_the_control_that_its_schema_calls_for():
    fields = {field.label: field for field in argument_fields(ORDER, SCHEMA)}
    kinds = ["integer", "number", "choice", "choice", "text", "text", "json", "text"]
    assert [field.kind for field in fields.values()] == kinds
    assert [label for _, label in fields["speed"].options] == ["slow", "fast"]
    assert (fields["count"].hint, fields["to.zip"].text) == ("How many. At least 1.", "0150")


@pytest.mark.parametrize(
    ("typed", "change"),
    [
        ({"count": " 3 "}, {"count": 3}),
        ({"price": "12.25"}, {"price": 12.25}),
        ({"speed": '"fast"', "gift": "true"}, {"speed": "fast", "gift": True}),
        ({"note": ""}, {"note": None}),
        ({"zip": "0042"}, {"to": {"zip": "0042"}}),
        ({"tags": '["a"]', "coupon": "7"}, {"tags": ["a"], "coupon": "7"}),
    ],
)
def test_only_what_was_changed_is_changed(typed, change):
    assert submit(ORDER, SCHEMA, **typed) == ORDER | change


@pytest.mark.parametrize(
    "text", ["", "1,000", "1 000", "12,50", "NaN", "1e999", "true", '"5"', '1],"value":[2']
)
def test_a_number_is_never_guessed_at(text):
    with pytest.raises(ValueError, match="price must be a number"):
        submit(ORDER, SCHEMA, price=text)


@pytest.mark.parametrize(
    "layout", ["{", "3", '[[[], "text", 0]]', '[[["count", "x"], "text", 0]]', '[[["a"], "b", 0]]']
)
def test_a_layout_that_does_not_fit_is_refused(layout):
    with pytest.raises(ValueError, match="does not fit"):
        edited_arguments(ORDER, layout, defaultdict(str))


def test_a_call_with_too_many_arguments_has_no_fields():
    assert not argument_fields({str(n): n for n in range(FIELDS_MAX + 1)}, {})


_KEYS = st.sampled_from(["a", "b", "type", "enum", "properties", "anyOf", "$ref", "const", "minimum"])
_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(_KEYS, _JSON, max_size=3), _JSON)
def test_a_form_that_is_left_alone_is_no_edit_whatever_the_schema(arguments, schema):
    assert submit(arguments, {"properties": {"a": schema}}) is None
    assert not any(set("\r\0\u202e") & set(field.text) for field in argument_fields(arguments, {}))
