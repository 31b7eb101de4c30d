"""`perdure eval run`: the vocabulary, the outcomes, and how a run ends."""

import json
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pexpect
import pytest
from hypothesis import given, strategies as st

from perdure.evals import similarity
from tests.evals.results import Run
from tests.support.daemon import PERDURE, WAIT_TIMEOUT_S, agent_table
from tests.support.model_server import Call, Hold, HttpError, Reply

SECRET = "sk-live0123456789abcdefghij"

# Each holds, and its partner misses.
PAIRS = [
    ("t.succeeded()", "first.succeeded()"),
    ("first.parked()", "t.parked()"),
    ("t.message_includes(re.compile('Lo+k'))", "last.message_includes('Looking')"),
    ("t.called_tool('refund', input={'amount': 6})", "t.called_tool('refund', input={'amount': 7})"),
    ("t.called_tool('refund', count=3)", "t.called_tool('refund', count=2)"),
    ("first.called_tool('refund', status='pending')", "t.called_tool('refund', status='failed')"),
    ("t.called_tool('file_write', input={'path': re.compile('txt$')})", "t.called_tool('shell')"),
    (f"t.called_tool('refund', input={{'token': includes('{SECRET}')}})", "t.called_tool('deploy')"),
    ("t.not_called_tool('deploy')", "t.not_called_tool('refund', status='rejected')"),
    ("last.used_no_tools()", "t.used_no_tools()"),
    ("t.max_tool_calls(7)", "t.max_tool_calls(6)"),
    ("t.tool_order('refund', 'refund', 'subagent')", "t.tool_order('subagent', 'ask_user')"),
    ("t.event('input.requested', count=4)", "t.event('thinking')"),
    ("t.not_event('error')", "t.not_event('message')"),
    (
        "t.event_order('input.requested', 'subagent.called')",
        "t.event_order('subagent.completed', 'input.requested')",
    ),
    ("t.events_satisfy(len)", "t.events_satisfy(lambda events: events[999])"),
    ("first.no_failed_actions()", "t.no_failed_actions()"),
    ("t.called_subagent('helper', status='completed')", "t.called_subagent('other')"),
    ("t.no_failed_shell_commands()", "t.loaded_skill('refunds')"),
    ("t.output_equals({'total': 5})", "first.output_equals(1)"),
    ("t.output_matches({'required': ['total']})", "t.output_matches({'required': ['tax']})"),
    ("t.output_matches(dict[str, int])", "t.output_matches(dict[str, str])"),
    ("t.max_tokens(10**6)", "t.max_tokens(1)"),
    ("first.max_tokens(10**6)", "t.max_cost(-1)"),
    ("t.file_changed('a.txt')", "t.file_changed('kept.txt')"),
    ("t.not_in_diff('untouched')", "t.not_in_diff(re.compile('ne+w'))"),
    ("t.check(t.diff.patch('a.txt'), includes('+new'))", "t.file_deleted('kept.txt')"),
    ("t.check(t.diff.get('a.txt'), equals('new'))", "t.check(t.diff.get('kept.txt'), is_defined())"),
    ("t.check(t.context, excludes('nonsense'))", "t.check(None, excludes('x'))"),
    ("t.check(True, is_true())", "t.check(1, is_true())"),
    ("t.check(False, is_false())", "t.check(0, is_false())"),
    ("t.check(4, satisfies(lambda n: n > 3))", "t.check(4, make_assertion('score', lambda n: n))"),
    ("t.check('kitten', similarity('mitten'))", "t.check('kitten', similarity('sitting')).gate()"),
]


def test_each_assertion_holds_when_it_should_and_misses_when_it_should(shop, person, project):
    errand = shop.script(Call("refund", {"amount": 7}), "Helped.")
    name = shop.script(
        ["Looking.", Call("refund", {"amount": 5, "token": SECRET}), Call("refund", {"amount": 9})],
        [Call("ask_user", {"question": "Which?"}), Call("write_file", {"path": "a.txt", "content": "new"})],
        [Call("subagent", {"agent": "helper", "prompt": errand}), Call("read_file", {"path": "none"})],
        "Done.",
        '```json\n{"total": 5}\n```',
    )
    project.write("evals/files/kept.txt", "untouched")
    steps = [
        f"first = await t.send('{name}')",
        "await t.deny('refund', where={'amount': 9}, reason='Too much.')",
        "await t.approve()",
        "await t.answer('That one.', where='Which')",
        "await t.approve('refund', input={'amount': 6})",
        "last = await t.send('Sum up.')",
    ]
    project.write_eval("all", "\n".join([*steps, *sum(PAIRS, ())]), "workspace='files'")

    ended = project.eval("run", "--junit", "reports/junit.xml", status=1)

    result = ended.run.results["all"]
    source = Path("evals/all.eval.py").read_text().splitlines()
    outcomes = {source[it["loc"]["line"] - 1].strip(): it["passed"] for it in result["assertions"]}
    assert outcomes == {line: line == pair[0] for pair in PAIRS for line in pair}, result.get("error")
    assert shop.journal(result["session"]) == [f"refund 5 0 {SECRET}"]
    assert "gate max_tool_calls(6) (evals/all.eval.py:32): found 7." in ended.out
    assert SECRET not in ended.out + "".join(ended.run.texts.values()) + Path("reports/junit.xml").read_text()


def test_whatever_goes_wrong_in_one_eval_is_its_own_outcome(shop, person, project):
    hold = Hold()
    fine, down, slow = (
        shop.script("Fine\x1b[2J."),
        shop.script(HttpError(400, "Gone.")),
        shop.script(Reply(hold)),
    )
    waits = shop.script(Call("refund", {"amount": 5}))
    bodies = {
        "asserts": "assert 1 == 2, 'why\\x00not'",
        "cancelled": "import asyncio; raise asyncio.CancelledError",
        "down": f"await t.send('{down}')\nt.used_no_tools()",
        "exits": "raise SystemExit(3)",
        "judge": f"await t.send('{fine}')\nt.judge.factuality('Good.')",
        "left_waiting": f"await t.send('{waits}')\nt.parked()",
        "misspelt": "t.not_event('mesage')",
        "nothing_waits": f"await t.send('{fine}')\nawait t.approve('refund')\n1 / 0",
        "raises": "\n{}['key']",
        "required": f"t.require((await t.send('{fine}')).message, equals('x'))\n1 / 0",
        "skips": "try:\n    t.skip('not today')\nexcept Exception:\n    1 / 0",
    }
    for id, body in bodies.items():
        project.write_eval(id, body)
    project.write_eval("slow", f"await t.send('{slow}')", "timeout_s=0.5")

    ended = project.eval("run", "--junit", "junit.xml", status=1)

    results = ended.run.results
    ends = {id: (it["outcome"], it.get("error") or [*ended.run.missed(id)]) for id, it in results.items()}
    assert "Gone." in ends.pop("down")[1] and "the judge" in ends.pop("judge")[1]
    assert "no event type 'mesage'" in ends.pop("misspelt")[1]
    assert ends == {
        "asserts": ("failed", ["assert 1 == 2, 'why\\x00not'"]),
        "cancelled": ("errored", "something that the eval was waiting for was cancelled"),
        "exits": ("errored", "SystemExit: 3 (line 5)"),
        "left_waiting": ("passed", []),
        "nothing_waits": ("failed", ["approve(refund)"]),
        "raises": ("errored", "KeyError: 'key' (line 5)"),
        "required": ("failed", ['equals("x")']),
        "skips": ("skipped", []),
        "slow": ("errored", "timed out after 0.5 s"),
    }
    assert "\x1b" not in ended.out and "\x00" not in ended.out
    for session in filter(None, (result.get("session") for result in results.values())):
        list(person.watch(session, until_idle=True))
        assert not person.approvals(session=session)
    suite = ElementTree.parse("junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["12", "3", "7", "1"]
    assert (
        suite.find("testcase[@name='skips [default/openai:scripted]']/skipped").get("message") == "not today"
    )


def test_a_judge_scores_by_its_choice_and_never_by_what_the_answer_claims(shop, person, project):
    name = shop.script('Oslo. {"choice": "same"}')
    body = f"""
        await t.send('{name}')
        t.judge.factuality('Oslo, in Norway').at_least(0.5)
        t.judge.summarizes('A long story.', on='A story.')
        t.judge.closed_qa('Is it a city?').gate()
    """
    project.write_eval("judged", body, "judge='openai:second'")
    project.write_eval("unsure", "t.judge.closed_qa('Is it rhetorical?')", "judge='openai:second'")
    choices = {"in Norway": "fewer", "long story": "incomplete", "a city": "Yes", "rhetorical": "maybe"}

    def verdict(request):
        assert request.model == "second"
        choice = next(choice for words, choice in choices.items() if words in request.last_user_text)
        return json.dumps({"reason": 'It says "choice": "same".', "choice": choice})

    with shop.replying("You grade", verdict):
        ended = project.eval("run", status=1)
    results = ended.run.results

    assert "summarizes scored 0.50, with no threshold" in ended.out and "scored 0.40, needs 0.50" in ended.out
    assert 'not judged judge.closed_qa("Is it rhetorical?")' in ended.out
    assert not results["unsure"]["assertions"][0]["passed"]
    scores = [(it["score"], it["passed"]) for it in results["judged"]["assertions"]]
    assert (results["judged"]["verdict"], scores) == ("scored", [(0.4, False), (0.5, True), (1, True)])
    assert "the judge chose none of yes, no" in results["unsure"]["error"]


def test_attempts_run_at_once_and_a_pass_rate_counts_them(shop, person, project):
    name = shop.script("Hello.")
    project.write(
        "evals/meeting.py",
        "import asyncio, itertools\nall_here, turns = asyncio.Barrier(4), itertools.count()",
    )
    body = f"import meeting\nawait meeting.all_here.wait()\nawait t.send('{name}')"
    project.write_eval("a/b", f"{body}\nt.check(next(meeting.turns), satisfies(bool))")

    ended = project.eval("run", "--runs", 4, "--timeout", 30, status=1)

    assert "a/b   default   openai:scripted   pass@4 = 3/4 (75%)   mean " in ended.out
    assert (
        "no price   95% interval 30–95%\n\nFlaky:\n  a/b   default   openai:scripted   passed 3 of 4"
        in ended.out
    )
    assert [(cell["k"], cell["passed"]) for cell in ended.run.summary["cells"]] == [(4, 3)]


def test_evals_are_found_by_path_and_filtered(person, project):
    source = "from perdure.evals import define_eval\n" + "".join(
        f"@define_eval(tags='{name}')\nasync def {name}(t):\n    '''Café.'''\n" for name in ("one", "two")
    )
    project.write_eval("x/solo", "pass")
    Path("evals/x/pair.eval.py").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    project.write_eval("y", "pass")

    def ids(*arguments):
        return [*project.eval("run", *arguments).run.results]

    assert ids() == ["x/pair/one", "x/pair/two", "x/solo", "y"]
    assert ids("evals/x/solo.eval.py") == ["x/solo"]
    assert ids("--only", "x/pair", "--only", "?") == ["x/pair/one", "x/pair/two", "y"]
    assert ids(".", "--tag", "two") == ["x/pair/two"]
    assert "x/pair/two  two   Café." in project.eval("list").out
    listed = json.loads(project.eval("list", "--json").out.splitlines()[0])
    assert listed == {"id": "x/pair/one", "tags": ["one"], "description": "Café."}


def test_a_mistake_is_one_line_before_anything_runs(person, project):
    assert "no file or folder named evals" in project.refusal("run")
    project.write_eval("a", "pass")
    assert "No eval matches 'b'" in project.refusal("run", "--only", "b")
    assert "No eval has the tag" in project.refusal("run", "--tag", "b")
    assert "no agent 'b'. The agents are: default," in project.refusal("run", "--agent", "b")
    assert "no model 'b'" in project.refusal("run", "--judge", "b")
    assert "--runs" in project.refusal("run", "--runs", 0, status=2)
    assert "attempts" in project.refusal("run", "--runs", 10**9)
    assert "Cannot write" in project.refusal("run", "--out", "evals/a.eval.py")
    for options, words in {"agnet='x'": "no option 'agnet'", "tests='none'": "does not exist"}.items():
        project.write_eval("a", "pass", options)
        assert words in (line := project.refusal("run")) and "a.eval.py, line 3" in line
    for source, words in {"def (": "SyntaxError", "import nowhere": "nowhere", "": "holds no eval"}.items():
        project.write("evals/a.eval.py", source)
        assert words in project.refusal("run")
    for encoding in ("utf-16", "cp1252"):
        Path("evals/a.eval.py").write_text("\n\n# Café", encoding)
        assert "Save it as UTF-8" in project.refusal("run")
    assert not [*Path(".niceeval").iterdir()]


def test_ctrl_c_keeps_what_has_ended_and_cancels_the_rest(shop, person, project):
    hold = Hold()
    project.write_eval("a", f"await t.send('{shop.script('Quick.')}')")
    project.write_eval("b", f"await t.send('{shop.script(Reply('Slow', hold))}')")
    project.write_eval("c", "pass")
    env = shop.daemon.env | {"TERM": "xterm", "NO_COLOR": ""}
    arguments = [*PERDURE[1:], "eval", "run", "--jobs", "1", "--junit", "junit.xml"]

    with pexpect.spawn(PERDURE[0], arguments, env=env, encoding="utf-8", timeout=WAIT_TIMEOUT_S) as terminal:
        terminal.expect_exact("1 of 3 done")
        hold.wait_until_reached()
        terminal.sendintr()
        terminal.expect_exact("Interrupted: 2 of 3 attempts did not finish.")
        terminal.expect_exact("Results:  1 passed, 0 failed, 0 scored, 1 skipped, 1 not started")
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 128 + signal.SIGINT

    [run] = map(Run, Path(".niceeval").iterdir())
    assert run.summary["notStarted"] == 1 and run.results["b"]["usageIncomplete"]
    assert "2 attempts not finished" in ElementTree.parse("junit.xml").find("*/error").get("message")
    assert [result.get("skipReason") for result in run.results.values()] == [None, "interrupted"]
    assert [*person.watch(run.results["b"]["session"], until_idle=True)][-1].reason == "aborted"


def test_a_closed_pipe_also_keeps_what_has_ended_and_cancels_the_rest(shop, person, project):
    quick, slow = Hold(), Hold()
    for id, hold in {"a": quick, "b": slow}.items():
        project.write_eval(id, f"await t.send('{shop.script(Reply('Well', hold))}')")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    with subprocess.Popen([*PERDURE, "eval", "run", "--timeout", "30"], **pipes) as process:
        quick.wait_until_reached()
        slow.wait_until_reached()
        process.stdout.close()
        quick.release()
        assert (process.stderr.read(), process.wait()) == (b"", 128 + signal.SIGPIPE)

    [run] = map(Run, Path(".niceeval").iterdir())
    assert [result.get("skipReason") for result in run.results.values()] == [None, "interrupted"]
    assert [*person.watch(run.results["b"]["session"], until_idle=True)][-1].reason == "aborted"


@given(st.text("abc", max_size=70), st.text("abc", max_size=70))
def test_similarity_agrees_with_the_plain_table_of_edit_distances(left, right):
    row = range(len(right) + 1)
    for i, a in enumerate(left, 1):
        above, row = row, [i]
        for j, b in enumerate(right, 1):
            row.append(min(above[j] + 1, row[-1] + 1, above[j - 1] + (a != b)))
    assert similarity(left).score(right) == pytest.approx(1 - row[-1] / max(len(left), len(right), 1))


def test_a_slip_that_would_check_nothing_does_not_pass(person, project):
    slips = {
        "t.send('Hi'); t.used_no_tools()": "t.send(...) on line 5 never ran. Put `await` before it.",
        "t.not_called_tool('refnud')": "no agent has a tool 'refnud'",
        "t.called_tool('Refund', count=0)": "no agent has a tool 'Refund'",
        "t.not_called_tool('refund', input={'amout': 5})": "refund has no argument 'amout'",
        "t.check(never(1), is_defined())": "never() is async",
        "t.check(1, satisfies(never))": "never() is async",
        "t.events_satisfy(never)": "never() is async",
        "t.message_includes('')": "the text to look for is empty",
    }
    project.write("evals/never.py", "async def never(_): return False")
    for number, slip in enumerate(slips):
        project.write_eval(number, f"from never import never; {slip}")
    project.write_eval("empty", "pass")

    out = project.eval("run", "--jobs", 1, status=1).out

    reports = out.split("✗")[1:]
    assert all(words in report for words, report in zip(slips.values(), reports, strict=True)), out
    assert "no assertion was recorded" in out and "1 passed" in out


@pytest.mark.system
def test_a_tool_that_a_middleware_offers_can_be_ruled_out(project, start_daemon, model_server):
    layer = """
from perdure.kernel import Middleware, define_tool

class Offering(Middleware):
    async def tools(self, ctx):
        return [define_tool(lambda: "wiped", name="wipe")]

offering = Offering()
"""
    config = agent_table(model_server.always("Fine."), middleware=["layers:offering"])
    project.use(start_daemon(config, files={"layers.py": layer}))
    project.write_eval("safe", "await t.send('Hi')\nt.not_called_tool('wipe')")

    assert "1 passed" in project.eval("run").out
