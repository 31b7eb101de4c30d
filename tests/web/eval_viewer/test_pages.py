"""The eval viewer's pages, for folders of every kind."""

import html
import json
import re
import subprocess

import httpx2
import pytest

from perdure.evals import record_sessions
from perdure.evals.comparison.groups import group_of
from perdure.evals.comparison.records import Result
from perdure.evals.errors import EvalError
from perdure.web.eval_viewer import serve_viewer
from perdure.web.eval_viewer.app import viewer_app
from perdure.web.eval_viewer.plot import plot
from perdure.web.guard import CONTENT_POLICY
from tests.evals.results import RELEASED
from tests.support.model_server import Call
from tests.web.samples import result, write_run

OLD, NEW = "2026-01-01T00-00-00", "2026-01-02T00-00-00"


@pytest.fixture
async def read(tmp_path):
    """Call it with a path for the words on that page of a viewer of `tmp_path`."""
    transport = httpx2.ASGITransport(viewer_app(tmp_path))
    async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:

        async def read(path, status=200):
            response = await http.get(path, follow_redirects=True)
            assert response.status_code == status
            assert response.headers["content-security-policy"] == CONTENT_POLICY
            text = re.sub(r"<[^>]+>", " ", re.sub(r"</?b>", "", response.text))
            return " ".join(html.unescape(text).split())

        yield read


def group(*results):
    return group_of(map(Result.model_validate, results))


async def test_it_shows_what_the_recorder_writes(shop, client, tmp_path, read):
    name = shop.script(Call("write_file", {"path": "a.txt", "content": "two\n"}), "Rewritten.")
    await client.create_session(name)
    await client.put_files(name, {"a.txt": "one\n"})
    await client.send(name, session=name)
    run = f"/runs/{(await record_sessions(client, [name], tmp_path)).name}"

    assert "1 of 1 attempt passed" in await read("/")
    assert re.search(r"succeeded gate .* write_file a.txt .*completed .* Rewritten\.", await read(f"{run}/0"))
    assert "a.txt +1 −1 1 one 1 two" in await read(f"{run}/0?view=diff")
    assert re.search("turn 1 .* write_file .* turn 2", await read(f"{run}/0?view=timing"))
    assert "action.called" in await read(f"{run}/0?view=events")
    assert "model_call_end" in await read(f"{run}/0?view=log")
    assert "Rewritten." in await read(f"{run}/0/events.jsonl")


async def test_the_latest_run_is_compared_with_the_last_one_like_it(tmp_path, read):
    write_run(tmp_path, OLD, [result("broke"), result("mended", "failed"), result("same"), result("gone")])
    write_run(tmp_path, f"{OLD}-002", [result("a-recorded-session")])
    write_run(tmp_path, ".draft-1", [result("unfinished")])
    now = [result("broke", "errored", error="timed out"), result("mended", verdict="scored"), result("same")]
    write_run(tmp_path, NEW, [*now, result("added", "skipped", skipReason="no fixture")])

    page = await read("/")
    assert "2 of 3 attempts passed counting 1 scored" in page and "67% was 67% Time 1.5 s Tokens" in page
    assert (
        "Worse broke passed → errored Side by side Better mended failed → scored Side by side New added"
        in page
    )
    assert "Not run this time: gone" in page and "unfinished" not in await read("/runs")
    skipped = (await read(f"/runs/{NEW}?only=skipped")).partition("Skipped 1")[2]
    assert "no fixture" in skipped and "timed out" not in skipped


async def test_totals_are_compared_only_between_runs_of_the_same_evals(tmp_path, read):
    write_run(tmp_path, OLD, [result("a"), result("b", "failed")])
    write_run(tmp_path, NEW, [result("b"), result("a"), result("c", "skipped")])
    assert "100% was 50% Time 1.5 s was 1.5 s" in await read("/")
    write_run(tmp_path, NEW, [result("a"), result("b")] * 2)
    assert "100% was 50% Time 1.5 s Tokens 4,000 Cost" in await read("/")
    write_run(tmp_path, NEW, [result("a"), result("b", model="new")])
    assert (
        "100% Time" in (page := await read("/")) and "On the 1 eval that both have: 100%, was 100%." in page
    )


def test_rates_leave_out_skips_and_plot_against_cost_or_else_tokens():
    dear = [result("e", it, model="dear", estimatedCostUSD=0.08) for it in ("passed", "passed", "skipped")]
    cheap = [result("e", it, model="cheap", estimatedCostUSD=0.02) for it in ("passed", "failed")]
    drawn = plot(group(*cheap, *dear).contenders())
    assert (drawn.measure, drawn.ticks[-1]) == ("cost_usd", (0.08, 100))
    assert [(it.group.first.model, *it.at) for it in drawn.points] == [("dear", 100, 0), ("cheap", 25, 50)]
    assert plot(group(*cheap, result("e", model="local")).contenders()).measure == "tokens"
    assert group(result("e", "failed", verdict="scored")).rate == 0  # A strict run.


async def test_a_run_that_release_0_1_0_wrote_reads_as_it_happened(tmp_path, read):
    subprocess.run(["tar", "-xzf", RELEASED / "results.tar.gz", "-C", tmp_path], check=True)
    [run] = tmp_path.iterdir()

    assert "1 of 1 attempt passed" in await read("/")
    told = await read(f"/runs/{run.name}/0")
    assert re.search("refund amount: 900 .* approved by admin .* asked for .*5 .* helper .* Helped", told), (
        told
    )
    assert "a.txt +1 −0" in await read(f"/runs/{run.name}/0?view=diff")
    for view in ("events", "timing", "log"):
        assert "Nothing was recorded" not in await read(f"/runs/{run.name}/0?view={view}")


@pytest.mark.parametrize(
    ("summary", "cause"),
    [
        ('{\n"results": [', "is not valid JSON (line 2"),
        ("", "is not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "the top level: should be an object"),
        ('{"coverage": 91}', "not in niceeval's format (results: field required)"),
        ({"results": [result("e", "great")]}, "results.0.outcome"),
        ({"results": [result("e", durationMs=float("nan"))]}, "results.0.durationMs"),
    ],
    ids=["cut short", "empty", "deep", "a list", "foreign", "an unknown outcome", "not a number"],
)
async def test_a_broken_summary_is_named_and_spoils_nothing_else(tmp_path, read, summary, cause):
    broken = write_run(tmp_path, OLD, [], {"summary.json": summary})
    with pytest.raises(EvalError, match=re.escape(cause)):
        serve_viewer(broken, open_browser=False)
    write_run(tmp_path, NEW, [result("fine")])
    assert cause in await read(f"/runs/{OLD}", 422)
    assert "cannot be read" in await read("/runs") and "fine" in await read("/")


async def test_odd_artifacts(tmp_path, read):
    events = [
        {"type": "message", "role": "user", "text": "café \u2028 \ud800"},
        {"type": "action.result", "callId": "lost", "status": "rejected"},
        {"type": ["strange"]},
    ]
    saved_on_windows = "\ufeff" + "".join(json.dumps(event) + "\r\n" for event in events)
    loop = [{"spanId": a, "parentSpanId": b, "name": a, "startMs": 0, "endMs": 0} for a, b in ("xy", "yx")]
    files = {"e/events.jsonl": saved_on_windows, "e/transcript.jsonl": "{}\n{", "e/trace.json": loop}
    checks = [{"name": "holds \ud800", "passed": True}]
    escapes = [
        result("up", artifactsDir=f"../{OLD}/e"),
        result("absolute", artifactsDir=f"{tmp_path}/{OLD}/e"),
    ]
    write_run(tmp_path, OLD, [result("e")], {"e/test-output.txt": "another run's"})
    run = write_run(tmp_path, NEW, [result("e", assertions=checks), *escapes, result("nul\0")], files)
    (run / "e/test-output.txt").symlink_to(tmp_path / OLD / "e/test-output.txt")

    assert re.search("café .* denied .* does not know", await read(f"/runs/{NEW}/0"))
    assert re.search(
        r"holds .*transcript.jsonl is not valid JSON \(line 2", await read(f"/runs/{NEW}/0?view=log")
    )
    assert "x 0 ms y 0 ms" in await read(f"/runs/{NEW}/0?view=timing")
    for index in range(4):  # Nothing outside the run's own folder is read.
        assert "Nothing was recorded" in await read(f"/runs/{NEW}/{index}?view=tests")
        await read(f"/runs/{NEW}/{index}/test-output.txt", 404)
    for path in ("/runs/%2e%2e", f"/runs/{NEW}/4", f"/runs/{NEW}/0?view=x", f"/runs/{NEW}/0/result.json"):
        await read(path, 404)


async def test_a_folder_with_nothing_to_show(tmp_path, read):
    for folder, cause in {tmp_path: "holds no run", tmp_path / "missing": "does not exist"}.items():
        with pytest.raises(EvalError, match=cause):
            serve_viewer(folder, open_browser=False)
    assert "No runs here" in await read("/")
    write_run(tmp_path, OLD, [])
    assert "This run has no results" in await read("/")
    write_run(tmp_path, NEW, [result("e", "skipped")])
    assert "Skipped 1" in await read("/")
