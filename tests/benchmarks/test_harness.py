"""The harness still runs, and the page holds what its results say."""

import json

import pytest

from tests.benchmarks import report, run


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


def test_the_page_shows_the_recorded_results_of_every_row():
    results = json.loads(run.RESULTS.read_text())
    assert list(results) == list(run.ROWS)
    assert report.tables(results) in report.PAGE.read_text(), "run: make bench ARGS=--docs"
