"""Attempts as JUnit XML, for a CI system to show."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree import ElementTree

from perdure.evals.reports.masking import masked
from perdure.evals.results import INTERRUPTED, Attempt

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit_xml(
    attempts: Sequence[Attempt], *, strict: bool = False, redact: bool = True, not_started: int = 0
) -> bytes:
    """An interrupted run has one more case, in error: a CI system would show mere skips as green."""

    def clean(text: str) -> str:
        return _NOT_XML.sub("\ufffd", masked(text) if redact else text)

    suite, counts = ElementTree.Element("testsuite", name="niceeval"), Counter[str]()
    for attempt in attempts:
        name = clean(f"{attempt.id} [{attempt.agent}/{attempt.model}]")
        case = ElementTree.SubElement(suite, "testcase", name=name, time=f"{attempt.duration_s:.3f}")
        if outcome := _outcome(attempt, strict):
            ElementTree.SubElement(case, outcome[0], message=clean(outcome[1]))
            counts[outcome[0]] += 1
    if unfinished := not_started + sum(attempt.skip_reason == INTERRUPTED for attempt in attempts):
        case = ElementTree.SubElement(suite, "testcase", name="the run", time="0.000")
        ElementTree.SubElement(case, "error", message=f"interrupted, with {unfinished} attempts not finished")
        counts["error"] += 1
    ends = [attempt.ended_at for attempt in attempts]
    suite.attrib |= {
        "tests": str(len(suite)),
        "failures": str(counts["failure"]),
        "errors": str(counts["error"]),
        "skipped": str(counts["skipped"]),
        "time": f"{max(ends) - min(attempt.started_at for attempt in attempts):.3f}",
    }
    ElementTree.indent(suite)
    return bytes(ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True)) + b"\n"


def _outcome(attempt: Attempt, strict: bool) -> tuple[str, str] | None:
    if attempt.verdict == "errored":
        return "error", attempt.error
    if attempt.fails(strict=strict):
        return "failure", "; ".join(assertion.name for assertion in attempt.missed)
    return ("skipped", attempt.skip_reason) if attempt.verdict == "skipped" else None
