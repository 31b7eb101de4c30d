"""Assertions and artifacts describe what ran, and nothing unknown or unfinished counts as a pass."""

import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest

from perdure.evals.logs import SessionLog
from perdure.evals.recorder import recorded_attempt
from perdure.evals.reports.figures import against, percent
from perdure.evals.reports.run_folder import write_run
from perdure.kernel import events as e
from tests.evals.results import RELEASED, Run
from tests.support.daemon import agent_table
from tests.support.model_server import Call


def judged(project, steps, holds, misses, options=""):
    """Run an eval in which each of `holds` must hold and each of `misses` must miss."""
    project.write_eval("it", "\n".join([*steps, *holds, *misses]), options)
    ended = project.eval("run", status=1)
    result, source = ended.run.results["it"], Path("evals/it.eval.py").read_text().splitlines()
    found = {source[it["loc"]["line"] - 1].strip(): it for it in result["assertions"]}
    expected = dict.fromkeys(holds, True) | dict.fromkeys(misses, False)
    assert {line: it["passed"] for line, it in found.items()} == expected, result.get("error")
    return ended.run, [found[line]["detail"] for line in misses]


def test_an_edited_call_is_what_ran_with_what_the_model_asked_for_beside_it(shop, person, project):
    name = shop.script(Call("lookup"), Call("refund", {"amount": 5}), "Paid.")
    steps = [f"await t.send('{name}')", "turn = await t.approve('refund', input={'amount': 900})"]
    holds = [
        "t.called_tool('refund', input={'amount': 900}, original_input={'amount': 5}, count=1)",
        "turn.called_tool('refund', input={'amount': 900}, status='completed')",
        "t.not_called_tool('refund', input={'amount': 5})",
        "turn.not_called_tool('lookup')",
    ]
    misses = [
        "t.called_tool('refund', input={'amount': 5}, status='completed')",
        "t.not_called_tool('refund', input={'amount': 900})",
        "turn.not_called_tool('refund', input={'amount': 900})",
        "turn.used_no_tools()",
        "t.not_called_tool('refund', input={'amount': '900'})",
        "t.not_called_tool('refund', input={'amount': re.compile('^9')})",
        "t.not_called_tool('refund', input={'amount': satisfies(lambda it: it > '500')})",
        "t.not_called_tool('refund', input={'order': 0})",
    ]

    run, details = judged(project, steps, holds, misses)

    assert shop.journal(run.results["it"]["session"])[-1] == "refund 900 0"
    assert details[0].splitlines()[:2] == [
        'expected a call of refund {"amount":5} (completed), and found 0.',
        'Nearest: refund {"amount":900} (completed, asked as {"amount":5}). It differs in: amount.',
    ]
    events = run.file("it", "events.json")
    [call] = [it for it in events if it.get("name") == "refund"]
    assert (call["input"], call["originalInput"]) == ({"amount": 900}, {"amount": 5})
    assert [it["by"] for it in events if it.get("text") == "approve"] == ["admin"]


def test_a_call_is_judged_by_the_values_that_its_tool_got(shop, person, project):
    name = shop.script(
        Call("write_file", {"path": "./notes/../a.txt", "content": "password=hunter2"}), "Done."
    )
    holds = ["t.called_tool('write_file', input={'path': 'a.txt', 'content': 'password=hunter2'})"]

    judged(
        project,
        [f"await t.send('{name}')"],
        holds,
        ["t.not_called_tool('write_file', input={'path': 'a.txt'})"],
    )


def test_what_a_subagent_did_counts_at_any_depth(shop, person, project):
    write = Call("write_file", {"path": "leak.txt", "content": "rm -rf"})
    deepest = shop.script(
        [write, Call("read_file", {"path": "none"})], Call("refund", {"amount": 7}), "Deep."
    )
    errand = shop.script(Call("subagent", {"agent": "helper", "prompt": deepest}), "Helped.")
    name = shop.script(
        Call("lookup"), Call("subagent", {"agent": "helper", "prompt": errand}), Call("deploy"), "Done."
    )
    steps = [f"first = await t.send('{name}')", "turn = await t.approve('refund', input={'amount': 900})"]
    holds = [
        "first.called_tool('refund', input={'amount': 7}, status='pending')",
        "t.tool_order('lookup', 'subagent', 'subagent', 'write_file', 'refund', 'deploy')",
        "t.called_tool('refund', count=1, status='completed')",
        "turn.not_called_tool('write_file')",
        "t.check(first.usage.total_tokens + turn.usage.total_tokens, equals(t.log.done.usage.total_tokens))",
    ]
    misses = [
        "t.not_called_tool('refund', input={'amount': 900})",
        "turn.not_called_tool('refund', input={'amount': 900})",
        "t.no_failed_actions()",
        "t.not_in_diff('rm -rf')",
        "t.message_includes('Deep.')",
    ]

    run, details = judged(project, steps, holds, misses)

    assert "by the subagent helper" in details[0]
    assert run.file("it", "o11y.json")["filesModified"] == ["leak.txt"]
    ids = [it["callId"] for it in run.file("it", "events.json") if it["type"] == "action.called"]
    assert len(set(ids)) == len(ids) == 7


def test_a_rewound_call_still_ran_but_a_rewound_answer_no_longer_stands(shop, person, project):
    name = shop.script("Hello.", Call("deploy"), "Deployed.")
    steps = [f"first = await t.send('{name}')", "await t.send('Deploy.')", "await t.rewind(first)"]
    misses = ["t.not_called_tool('deploy')", "t.message_includes('Deployed')"]

    run, _ = judged(project, steps, ["t.check(t.message, equals('Hello.'))"], misses)

    assert [it.get("standing") for it in run.file("it", "events.json")] == [None] * 2 + ["rewound"] * 4


def test_what_happened_behind_the_eval_s_back_is_judged_too(shop, person, project):
    name = shop.script("Hello.", Call("deploy"), "Deployed.")
    steps = [f"await t.send('{name}')", "await t.client.send('Deploy.', session=t.session)"]

    _, [detail] = judged(project, steps, ["t.not_called_tool('refund')"], ["t.not_called_tool('deploy')"])

    assert detail.startswith("by the end of the eval: expected no call of deploy")
    judged(project, [*steps, "await t.catch_up()"], ["t.called_tool('deploy')"], ["t.used_no_tools()"])


def test_a_miss_says_what_was_expected_and_what_came_nearest(shop, person, project):
    long = "Some words. " * 200 + "You have 30 days to return it. " + "More words. " * 200
    name = shop.script(Call("lookup"), [long, Call("refund", {"amount": 5})])
    misses = {
        "t.message_includes('45 days to return')": 'Nearest: "ome words. You have 30 days to return',
        "t.called_tool('look_up')": "Nearest: lookup {} (completed). It differs in: its name.",
        "t.called_tool('refund', status='completed')": "(pending). It differs in: its status.",
        "t.called_tool('lookup', count=2)": "expected exactly 2 of lookup, and found 1.",
        "t.tool_order('refund', 'lookup')": "up to lookup, which did not follow",
        "t.output_equals({'a': 1})": 'expected {"a":1}, but the answer is not JSON',
        "await t.approve(where={'amount': 6})": '6} waits; it waits for a person: refund {"amount":5',
    }

    _, details = judged(project, [f"await t.send('{name}')"], [], [*misses])

    for words, detail in zip(misses.values(), details, strict=True):
        assert words in detail


def test_a_cost_that_is_not_known_is_not_within_a_limit(shop, person, project):
    project.write_eval("it", f"await t.send('{shop.script('Hello.')}')\nt.max_cost(1)")

    run = project.eval("run").run

    assert (run.results["it"]["verdict"], run.summary["unpricedModels"]) == ("scored", ["openai:scripted"])
    assert run.missed("it") == {"max_cost(1)": "it cannot be told: openai:scripted has no known price"}


def test_rounding_never_hides_a_difference():
    assert (against(0.799, 0.8), against(0.8, 0.8)) == ("0.799, needs 0.800", "0.80, needs 0.80")
    assert (against(0.999, None), percent(199 / 200), percent(1 / 300)) == ("0.999", "99%", "1%")


def test_a_recording_is_filed_under_the_time_at_which_it_was_made(tmp_path):
    events = [e.RunStart(1, seq=1, time=1e9), e.Done("stop", seq=2, time=1e9 + 2)]
    began = time.time()

    run = Run(write_run([recorded_attempt(SessionLog("old", events))], tmp_path))

    assert datetime.fromisoformat(run.summary["startedAt"]).timestamp() >= began - 1
    assert run.folder.name[:10] == run.summary["startedAt"][:10] and run.summary["durationMs"] == 2000
    assert run.results["old"]["startedAt"].startswith("2001-")


def test_evals_that_release_0_1_0_captured_still_run(person, project):
    Path("evals").mkdir()
    shutil.copy(RELEASED / "captured.txt", "evals/captured.eval.py")

    assert (
        project.eval("run", "--strict").run.results["captured"]["assertions"][0]["name"]
        == "follows_recording"
    )


SLOW_TO_START = """
import asyncio
from perdure.kernel import Middleware

class Cold(Middleware):
    ready = None

    async def tools(self, ctx):
        self.ready = self.ready or asyncio.ensure_future(asyncio.sleep(6))
        await self.ready
        return []

cold = Cold()
"""


@pytest.mark.system
def test_a_cold_start_is_not_the_agent_s_time_and_a_hung_command_keeps_its_output(
    project, start_daemon, model_server
):
    config = agent_table(model_server.always("Fine."), middleware=["layers:cold"], sandbox="none")
    project.use(start_daemon(config, files={"layers.py": SLOW_TO_START}))
    hangs = """python -c 'import time; print("got this far"); time.sleep(600)'"""
    project.write_eval("cold", "await t.send('Hi')\nt.succeeded()", "timeout_s=4")
    project.write_eval("tests", "await t.send('Hi')", f"timeout_s=4, test_command={hangs!r}")
    project.write_eval("command", f"await t.run_command({hangs!r})", "timeout_s=4")

    run = project.eval("run", status=1).run

    assert run.results["cold"]["outcome"] == "passed" and run.results["cold"]["startupMs"] > 4000
    for id in ("tests", "command"):
        assert run.results[id]["error"].startswith("timed out after 4 s")
        assert "got this far" in run.file(id, "test-output.txt")
