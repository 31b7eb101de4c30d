"""One eval over the rows of a file."""

import re
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pytest
from pydantic import BaseModel
from typing_extensions import TypedDict

from perdure.evals import EvalError
from perdure.evals.datasets import read_cases

CLEAN = 'id,question,days\nbook,"Café, or\nnot?",30\nfood,Fresh?,0\n'
ROWS = [
    {"id": "book", "question": "Café, or\nnot?", "days": "30"},
    {"id": "food", "question": "Fresh?", "days": "0"},
]


@dataclass
class Row:
    days: float
    urgent: bool = False
    due_at: datetime | None = None


def read(tmp_path, content, name="cases.csv", *row_type):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [case.value for case in read_cases(tmp_path / name, *row_type)]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        'sep=;\nid;question;days\nbook;"Café, or\nnot?";30\nfood;Fresh?;0\n',
        'id\tquestion\tdays\nbook\t"Café, or\nnot?"\t30\nfood\tFresh?\t0\n',
        '\n;;;\nid ; question;days;\n;;;\nbook; "Café, or\nnot?";30;\nfood;Fresh? ;0;\n;;;\n\n',
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_reads_like_a_clean_one(tmp_path, saved):
    assert read(tmp_path, saved) == ROWS


@pytest.mark.parametrize(
    ("name", "saved", "cause"),
    [
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8 text. Save it as UTF-8"),
        ("a.csv", CLEAN.encode("utf-16"), "not UTF-8 text"),
        ("a.xlsx", b"PK", "save it as CSV UTF-8"),
        (
            "a.csv",
            "Refund cases,,\n" + CLEAN,
            "line 2 has 'question' in column 2, which has no name on line 1",
        ),
        ("a.csv", "Refund cases\n\n" + CLEAN, "delete any title"),
        ("a.csv", CLEAN + "toy,Hm\n", "line 5 has 2 of the 3 columns"),
        ("a.csv", CLEAN + 'toy,"Hm,1\n', "line 5 has a quote that is not closed"),
        ("a.csv", CLEAN + "food,Again?,1\n", "lines 4 and 5 both have the id 'food'"),
        ("a.csv", CLEAN + ",Total,30\n", "line 5 needs text or a whole number as its id"),
        ("a.csv", CLEAN + "Total,,30\n", "line 5 looks like a row of totals"),
        ("a.csv", CLEAN + CLEAN, "line 5 repeats the names"),
        ("a.csv", "days,days\n1,2\n", "names the column 'days' twice"),
        ("a.csv", "days\n", "it has no rows"),
        ("a.csv", "Day\n1\n", "line 2 has no 'days'. It has: Day."),
        ("a.csv", "# Exported: today\n# By: Ann\n" + CLEAN, "delete any title"),
        ("a.csv", "Refund cases\nid;days\na;1\n", "delete any title"),
        ("a.csv", "days\nNaN\n", "line 2, days is NaN. Write a number"),
        ("a.csv", "days,due_at\n1,46037.5\n", "due_at is 46037.5, a spreadsheet's number for a day"),
        ("a.csv", "id;days\na;1,5\n", 'line 2, days is "1,5": Input should be a valid number'),
        ("a.csv", "id;days\na;1.500\n", "may mark thousands or decimals"),
        ("a.csv", "id,days\na,\n", 'line 2, days is "": Field required'),
        ("a.jsonl", '{"days": 1}\n\n{"days": \n', "line 3 should be one whole JSON object"),
        ("a.jsonl", '[{"days": 1}]', "line 1 should be one whole JSON object: expected a JSON object"),
    ],
)
def test_a_file_that_could_be_misread_gets_a_message_with_the_cause(tmp_path, name, saved, cause):
    with pytest.raises(EvalError, match=f"{name}: .*{re.escape(cause)}"):
        read(tmp_path, saved, name, Row)


def test_an_annotated_row_has_values_of_its_types(tmp_path):
    rows = read(tmp_path, "days,urgent\n1.5,FALSE\n2,TRUE\n3,\n", "a.csv", Row)
    assert rows == [Row(1.5, False), Row(2, True), Row(3, False)]


def test_a_column_fills_its_field_whatever_its_capitals_and_spaces(tmp_path):
    class Model(BaseModel):
        is_urgent: bool = False

    class Keys(TypedDict, total=False):
        is_urgent: bool

    saved = "DAYS,Urgent,Due at,Is-Urgent\n2,TRUE,2026-01-31,TRUE\n"
    assert read(tmp_path, saved, "a.csv", Row) == [Row(2, True, datetime(2026, 1, 31))]
    assert read(tmp_path, saved, "a.csv", Model) == [Model(is_urgent=True)]
    assert read(tmp_path, saved, "a.csv", Keys) == [{"is_urgent": True}]


def test_a_lone_column_may_hold_a_semicolon(tmp_path):
    assert read(tmp_path, "ask\nThis; that\nOther\n") == [{"ask": "This; that"}, {"ask": "Other"}]


def test_each_row_is_a_case_of_its_own_and_keeps_its_baseline_when_rows_move(shop, person, project):
    name = shop.script("You have 30 days.")
    source = f"""
        from perdure.evals import define_eval

        @define_eval(dataset="cases.%s")
        async def it(t, row):
            await t.send("{name}")
            t.message_includes(f"have {{row['days']}} days")
    """
    project.write("evals/table.eval.py", source % "csv")
    project.write("evals/lines.eval.py", source % "jsonl")
    project.write("evals/cases.csv", CLEAN)
    Path("evals/cases.jsonl").write_bytes(b'\xef\xbb\xbf{"days": 30}\r\n\r\n{"days": 45}\r\n')

    first = project.eval("run", status=1)

    outcomes = {id: result["outcome"] for id, result in first.run.results.items()}
    assert outcomes == {
        "lines/1": "passed",
        "lines/2": "failed",
        "table/book": "passed",
        "table/food": "failed",
    }
    assert first.out.startswith("Discovered 4 evals\n") and first.run.results["table/book"]["row"] == ROWS[0]
    project.write("evals/cases.jsonl", '{"days": 45}\n{"days": 30}\n')
    assert "Nothing regressed" in project.eval("run", "--only", "lines", "--baseline", first.run.folder).out
    project.write("evals/table.eval.py", source.replace(", row", "") % "csv")
    assert "takes the row too" in project.refusal("run")
