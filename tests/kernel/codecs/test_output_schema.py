"""Answers that must fit a JSON Schema, and the schemas that are refused."""

import json
import re

import pytest

from perdure.kernel import create_agent, fake_provider
from perdure.kernel.codecs.output_schema import checked_schema, schema_problems

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
CITY = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": r"^\p{Lu}"}, "people": {"$ref": "#/$defs/count"}},
    "required": ["name", "people"],
    "$defs": {"count": {"type": "integer"}},
}


@pytest.mark.parametrize("draft", [{}, {"$schema": DRAFT_7, "$id": "https://example.com/city"}])
async def test_an_answer_is_repaired_until_it_fits(draft):
    replies = ['{"name": "oslo", "people": "many"}', 'Here: ```json\n{"name": "Oslo", "people": 7}\n```']
    agent = create_agent(fake_provider(replies))

    result = await agent.send("Norway's capital?", output=CITY | draft)

    assert result.output == json.loads(result.text) == {"name": "Oslo", "people": 7}
    (repair,) = [event for event in await agent.history() if event.type == "repair"]
    assert "name: 'oslo' does not match" in repair.problem and "people: 'many' is not" in repair.problem
    assert (await agent.history())[-1].typed


async def test_an_answer_that_never_fits_is_an_error_and_no_output():
    agent = create_agent(fake_provider(lambda _: "NaN"), output={"type": "number"})
    result = await agent.send("How many?")
    assert (result.stop_reason, result.output, (await agent.history())[-1].typed) == ("error", None, False)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("[]", "expected a JSON object"),
        ("{", "Expecting"),
        ({}, "any answer would fit"),
        ({"name": "string"}, "any answer would fit"),
        ({"type": "strin"}, "type: 'strin'"),
        ({"properties": {"a": {"required": True}}}, "properties.a.required"),
        ({"$schema": "https://example.com/mine", "type": "object"}, "$schema must be"),
        ({"$ref": "http://127.0.0.1:9/a.json"}, "none is fetched"),
        ({"items": {"$ref": "file:///a.json"}}, "none is fetched"),
        ({"$ref": "#/$defs/gone"}, "points to no schema"),
        ({"$ref": "#"}, "without end"),
        ({"items": {"$schema": DRAFT_7}}, "only at the top"),
        ({"items": {"$id": "https://example.com/a"}}, "only at the top"),
        ({"pattern": "(?=a)"}, "RE2"),
        ({"$ref": "#/x", "x": {"patternProperties": {"(a+)+$": {}}}}, "patternProperties is not supported"),
        ({"$ref": "#/x", "x": {"type": 3}}, "type: 3"),
        ({"type": "string", "description": "x" * 64_000}, "64,000 bytes"),
        ({"anyOf": [{}] * 1_000}, "1,000 parts"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_held_is_refused_with_its_cause(schema, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        checked_schema(schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": "^(a+)+$"}, "aaa", "a" * 100 + "!"),
        ({"$schema": DRAFT_7, "pattern": "^(a+)+$", "items": {"$ref": "#"}}, ["a"], ["a" * 100 + "!"]),
        ({"multipleOf": 0.01}, 19.99, 19.999),
        ({"type": "string", "format": "date"}, "2026-02-28", "2026-02-30"),
        ({"type": "string", "format": "date-time"}, "2026-02-28T10:00:00Z", "tomorrow"),
        ({"uniqueItems": True}, [{"n": n} for n in range(5_000)], [{"n": n % 4_999} for n in range(5_000)]),
    ],
    ids=range(6),
)
def test_values_are_judged_as_the_schemas_author_means(schema, good, bad):
    text = checked_schema(schema)
    assert not schema_problems(text, good) and schema_problems(text, bad)


@pytest.mark.system
async def test_a_schema_that_would_take_for_ever_ends_its_run():
    levels = {f"n{n}": {"allOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 2} for n in range(60)}
    schema = {"items": {"$ref": "#/$defs/n0"}, "$defs": levels | {"n60": {"type": "number"}}}
    result = await create_agent(fake_provider(["[1]"]), output=schema).send("Go.")
    assert result.stop_reason == "error" and "takes too long" in result.error
