"""Reading a run folder, which also checks every file in it against the schema."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator

DEFINITIONS = json.loads(Path(__file__).with_name("niceeval.schema.json").read_text())["$defs"]
RELEASED = Path(__file__).with_name("release-0.1.0")  # What that release itself wrote.


class Run:
    def __init__(self, folder):
        self.folder = Path(folder)
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        self.texts = {path.relative_to(folder).as_posix(): path.read_bytes().decode() for path in paths}
        self.files = {name: _checked(Path(name).name, text) for name, text in self.texts.items()}
        self.summary = self.files["summary.json"]
        self.results = {result["id"]: result for result in self.summary["results"]}
        assert self.summary["runId"] == self.folder.name
        for result in self.summary["results"]:
            assert self.file(result, "result.json") == result
            assert self.file(result, "events.json") == self.file(result, "events.jsonl")
            spans = self.file(result, "trace.json")
            assert {span.get("parentSpanId") for span in spans} <= {None, *(span["spanId"] for span in spans)}

    def file(self, result, name):
        """One of an attempt's files, parsed. `result` is its result or its eval's id."""
        result = self.results[result] if isinstance(result, str) else result
        return self.files[f"{result['artifactsDir']}/{name}"]

    def missed(self, id):
        """The detail of each assertion that did not pass, by name."""
        assertions = self.results[id]["assertions"]
        return {it["name"]: it.get("detail", "") for it in assertions if not it["passed"]}


def _checked(name, text):
    if name.endswith(".jsonl"):
        value = [json.loads(line) for line in text.splitlines()]
    else:
        value = json.loads(text) if name.endswith(".json") else text
    Draft202012Validator({"$defs": DEFINITIONS, **DEFINITIONS[name]}).validate(value)
    return value
