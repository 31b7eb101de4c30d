"""The harness still runs, and the page holds what its results say."""

import json

import pytest

from tests.benchmarks import report, run
from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.stage import DAEMON, DBOS, LIBRARY


@pytest.mark.system
@pytest.mark.timeout(900)
def test_every_row_runs_at_a_tiny_size_and_runs_merge(tmp_path, capsys):
    results, (first, *rest) = tmp_path / "results.json", run.ROWS
    for rows in ([first], rest):
        run.main([*rows, "--small", "--no-peers", "--json", str(results)])
    rows = json.loads(results.read_text())
    assert list(rows) == list(run.ROWS)
    assert all(row["figures"] and all(each["samples"] for each in row["figures"]) for row in rows.values())
    assert "| 20 parked sessions: memory more than idle |" in capsys.readouterr().out


def test_the_pages_show_the_recorded_results_of_every_row():
    results, page = json.loads(run.RESULTS.read_text()), report.PAGE.read_text()
    assert set(results) <= set(run.ROWS)
    for part in (report.measured_on(results), report.headlines(results)):
        assert part in page, "run: make bench ARGS=--docs"
    assert report.tables(results, run.ROWS) in report.ALL_RESULTS.read_text(), "run: make bench ARGS=--docs"


def test_a_contender_that_ran_in_fewer_rounds_is_compared_in_those_rounds():
    speed = Comparison("", "", {"ours": [10, 1, 1, 40, 1, 1], "seldom": [5, 10], "slow": [1] * 6}, "highest")
    assert speed.ratio("ratio", "ours", ["slow", "seldom"]) == [Figure("ratio", [2, 4], "× seldom")]


def test_the_headlines_show_a_drifting_median_a_missed_target_and_a_peer_that_wins():
    steady, drifting, *absent = report.HEADLINES
    figures = (
        Figure(steady, [8, 8, 8.5, 8.5], "×", ("at least", 7.5)),
        Figure(drifting, [3, 3, 4, 4], "×", ("at least", 5)),
    )
    stored = Comparison("stored", "kB", {LIBRARY: [1], DAEMON: [3], DBOS: [2]})
    row = {"date": "2026-01-02", "figures": [vars(each) for each in figures], "comparisons": [vars(stored)]}
    lines = report.headlines({"steps": row}).splitlines()
    assert lines[2:5] == [
        f"| {steady} | 8.25 × | 8 and 8.5 | at least 7.5 | met | 2026-01-02 |",
        f"| {drifting} | 3.5 × | 3 and 4, unsteady | at least 5 | **missed** | 2026-01-02 |",
        f"| {absent[0]} | not measured |  |  |  |  |",
    ]
    assert lines[-1] == "- stored (kB): bare DBOS has 2, the perdure daemon 3."
