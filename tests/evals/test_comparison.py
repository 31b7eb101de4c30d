"""Did a change make it worse?"""

import pytest

from perdure.evals import compare_runs
from perdure.evals.noise import Tally, is_noise
from tests.web.samples import result, write_run


def repeated(id, passed, tried, **keys):
    return [result(id, "passed" if n < passed else "failed", **keys) for n in range(tried)]


@pytest.fixture
def compared(tmp_path):
    """Call it with runs, the oldest first, to compare the last with those before it."""

    def compared(*runs):
        folders = [write_run(tmp_path, f"2026-01-{day:02}T00-00-00", run) for day, run in enumerate(runs, 1)]
        return compare_runs(folders[-1], tmp_path)

    return compared


def test_intervals_and_noise_agree_with_the_textbook():
    assert Tally(4, 5).interval == pytest.approx((0.3755, 0.9638), abs=1e-4)
    assert Tally(0, 10).interval == pytest.approx((0, 0.2775), abs=1e-4)
    # From 10 of 10, a fall to 7 has the chance 0.105, and one to 6 has 0.043.
    assert [is_noise(Tally(10, 10), Tally(n, 10)) for n in (7, 6)] == [True, False]
    assert not is_noise(Tally(1, 1), Tally(0, 1)) and is_noise(Tally(4, 5), Tally(0, 1))


@pytest.mark.parametrize(
    "between",
    [
        [result("other")],
        [result("e", "failed", model="small", modelId="tiny"), result("e", "failed", agent="b")],
        [result("e", "skipped", skipReason="interrupted")],
    ],
    ids=["a partial run", "an experiment", "an interrupted run"],
)
def test_an_eval_is_compared_with_its_own_last_result_whatever_came_between(compared, between):
    [change] = compared([result("e")], *[between] * 25, [result("e", "failed")]).changes
    assert (change.kind, change.since, change.moved_from) == ("worse", "2026-01-01T00-00-00", "")


def test_a_model_is_the_same_under_another_name_and_another_under_the_same_name(compared):
    aliased, failed = result("e", model="big", modelId="m"), result("e", "failed")
    assert [(it.kind, it.moved_from) for it in compared([failed], [aliased], [failed]).changes] == [
        ("worse", "")
    ]
    repointed = result("e", "failed", model="big", modelId="n")
    assert [it.moved_from for it in compared([failed], [aliased], [repointed]).regressions] == ["a/m"]


def test_a_switch_of_model_is_a_change_but_one_more_model_is_not(compared):
    switched = result("e", "failed", model="new")
    assert compared([result("e")], [switched]).regressed
    assert [it.kind for it in compared([result("e")], [result("e"), switched]).changes] == ["new", "same"]


def checks(*held):
    return {"assertions": [{"name": name, "passed": name in held} for name in "ab"]}


@pytest.mark.parametrize(
    ("before", "now", "kind", "regressed"),
    [
        ([result("e", "failed")], [result("e", "errored")], "worse", True),
        ([result("e", "errored")], [result("e", "failed")], "changed", False),
        ([result("e", "failed", **checks("a"))], [result("e", "failed", **checks())], "worse", True),
        ([result("e", "failed", **checks("a"))], [result("e", "failed", **checks("a"))], "same", False),
        ([result("e")], [result("e", verdict="scored")], "worse", False),
        ([result("e")], [result("e", "failed", verdict="scored")], "worse", True),
        ([result("e", verdict="scored")], [result("e", "failed", verdict="scored")], "same", False),
        ([result("e")], [result("e", "skipped")], "not run", False),
        (repeated("e", 5, 5), repeated("e", 4, 5), "within noise", False),
        (repeated("e", 5, 5), repeated("e", 1, 5), "worse", True),
        (repeated("e", 2, 2), repeated("e", 0, 2), "worse", True),
        (repeated("e", 1, 5), repeated("e", 5, 5), "better", False),
    ],
)
def test_each_kind_of_change(compared, before, now, kind, regressed):
    comparison = compared(before, now)
    assert ([it.kind for it in comparison.changes], comparison.regressed) == ([kind], regressed)


def test_falls_that_are_each_within_noise_can_add_up(compared):
    runs = [[it for id in "abcdef" for it in repeated(id, passed, 5)] for passed in (5, 3)]
    comparison = compared(*runs)
    assert (comparison.regressions, comparison.regressed, comparison.rates) == ([], True, (1, 0.6))
    assert not comparison.is_within_noise


def test_with_a_baseline_only_what_regressed_fails(person, project):
    def evals(**bodies):
        for id, body in bodies.items():
            project.write_eval(id, f"t.check({body}, is_true())")

    evals(steady=True, broken=False, fragile=True)
    baseline = project.eval("run", "--out", "kept", status=1).run.folder
    evals(added=False)

    out = project.eval("run", "--baseline", baseline).out
    assert "new           added [default/openai:scripted]: failed" in out and "Nothing regressed." in out
    assert out.endswith("\nResults:  2 passed, 2 failed, 0 scored, 0 skipped\n")

    evals(fragile=False, broken=True)
    out = project.eval("run", "--baseline", "kept", status=1).out
    assert "regressed     fragile [default/openai:scripted]: passed → failed" in out and "1 regressed." in out
    assert (
        "Nothing could be compared"
        in project.eval("run", "--only", "added", "--baseline", "kept", status=1).out
    )
    assert "does not exist" in project.refusal("run", "--baseline", "none")
    (baseline / "summary.json").write_text("{")
    assert "not valid JSON" in project.refusal("run", "--baseline", "kept")
