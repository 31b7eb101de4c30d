"""Real sessions, captured and replayed."""

import re
from pathlib import Path

import pytest

from perdure.client import RefusedError, SyncClient
from perdure.kernel import ImageBlock
from tests.support.daemon import agent_table
from tests.support.model_server import Call, Hold, HttpError, Reply, wait_for

SECRET = "sk-live0123456789abcdefghij"
AWKWARD = 'He said """no""" \\ {x} \u202e\x00\n' + "a long line, " * 10 + "\nit's é"


def waiting(person, session, count=1):
    wait_for(lambda: len(person.approvals(session=session)) == count, "a request")
    return person.approvals(session=session)


def finish(person, session):
    list(person.watch(session, until_idle=True))


def conversation(person, session):
    return [
        (entry.origin, entry.message.text, entry.message.tool_results)
        for entry in person.state(session).entries
    ]


def test_a_session_with_everything_in_it_replays_offline_and_live_and_runs_no_tool(shop, person, project):
    hold, gate, errand = Hold(), shop.new_gate(), shop.script("Helped.")
    name = shop.script(
        [
            hold,
            Call("refund", {"amount": 5}),
            Call("refund", {"amount": 9}),
            Call("refund", {"amount": 5000}),
        ],
        [Call("ask_user", {"question": "Which?", "options": ["a"]}), Call("deploy", {"gate": 7})],
        [Call("subagent", {"agent": "helper", "prompt": errand}), Call("build", {"gate": gate})],
        AWKWARD,
        "That is the follow-up.",
        "The build is done.",
        [Call("write_file", {"path": "a", "content": AWKWARD}), Call("deploy")],
        "All done.",
    )
    person.start(name, session=name)
    hold.wait_until_reached()
    person.steer(name, "Be quick.")
    person.start("And then say so.", session=name, if_busy="follow_up")
    hold.release()
    five, nine = sorted(waiting(person, name, 2), key=lambda request: request.input["amount"])
    person.deny(nine.id, "Too much.")
    person.approve(five.id, input={"amount": 4})
    person.answer(waiting(person, name)[0].id, "a")
    finish(person, name)
    shop.open_gate(gate)
    wait_for(lambda: person.session(name).runs == 2, "the task to wake the session")
    finish(person, name)
    person.send([AWKWARD, ImageBlock("image/png", b"\x89PNG")], session=name)

    assert project.eval("capture", name).out == f"evals/{name}.eval.py\n"
    asked = len(shop.model.requests)
    offline = project.eval("run").run.results[name]
    assert len(shop.model.requests) == asked
    live = project.eval("run", "--live").run.results[name]
    assert len(shop.model.requests) == asked + 8

    assert (offline["model"], offline["usage"]["inputTokens"], live["model"]) == (
        "recorded",
        0,
        "openai:scripted",
    )
    for result in (offline, live):
        assert result["assertions"][0] == {
            "name": "follows_recording",
            "severity": "gate",
            "score": 1,
            "passed": True,
        }
        assert conversation(person, result["session"]) == conversation(person, name)
        assert not result["hasSources"], "niceeval's code view would hide what followed the steers"
        assert not shop.journal(result["session"]) and not person.sessions(parent=result["session"])
        assert "workspace_changed" not in {event.type for event in person.log(result["session"])}
    assert sorted(shop.journal(name)) == ["deploy", "refund 4 0"]


def test_runs_that_failed_or_were_cancelled_or_interrupted_replay_too(shop, person, project):
    name, holds, gate = shop.script("Hello."), [Hold(), Hold()], shop.new_gate()
    with shop.replying(name, HttpError(400, f"Bad key {SECRET}")):
        person.send(f"{name} {SECRET}", session=name)
    with shop.replying(name, Call("refund", {"amount": 5, "token": "hunter2"})):
        person.start("Refund it.", session=name)
        waiting(person, name)
    person.cancel(name)
    finish(person, name)
    with shop.replying(name, Call("deploy", {"gate": gate})):
        person.start("Deploy it.", session=name)
        wait_for(lambda: shop.journal(name), "the tool to start")
    person.cancel(name)
    finish(person, name)
    with shop.replying(name, Reply("Well", holds[0])):
        person.start("Think.", session=name)
        holds[0].wait_until_reached()
    person.send("No, stop.", session=name, if_busy="interrupt")
    finish(person, name)
    with shop.replying(name, Call("refund", {"amount": 1})):
        person.start("This run is still open.", session=name)
        waiting(person, name)

    project.eval("capture", name, "--out", "evals/rough.eval.py")
    person.cancel(name)
    result = project.eval("run").run.results["rough"]

    ends = [event.reason for event in person.log(result["session"]) if event.type == "done"]
    assert ends == ["error", "aborted", "aborted", "aborted", "stop"]
    source = Path("evals/rough.eval.py").read_text()
    assert "It stops before the run that is still open." in source
    assert SECRET not in source and "hunter2" not in source


def test_a_live_model_that_makes_another_call_is_stopped_there(shop, person, project):
    name = shop.script(Call("lookup"), Call("deploy", {"gate": ""}), "Deployed.")
    person.send(name, session=name)
    project.eval("capture", name)
    file = Path(f"evals/{name}.eval.py")

    def reworded(request):
        return [Call("lookup"), ["Here goes.", Call("deploy", {"gate": "other"})], "It is out."][request.turn]

    with shop.replying(name, reworded):
        run = project.eval("run", "--model", "openai:second", status=1).run
        file.write_text(file.read_text().replace("(RECORDING)", '(RECORDING, ignore=["input.gate"])'))
        project.eval("run", "--live")

    assert run.missed(name)["follows_recording"].splitlines() == [
        "The run left the recording at step 3 (- recorded, + now):",
        f"  user: {name}",
        "  model calls lookup {}",
        "  lookup completed: found it",
        '- model calls deploy {"gate": ""}',
        '+ model calls deploy {"gate": "other"}',
    ]
    assert [request.model for request in shop.requests(name)].count("second") == 2


def test_a_replay_shows_what_a_smaller_window_does_to_the_conversation(shop, person, project):
    name = shop.script(*[Call("awkward", {"kind": "big", "size": 9000})] * 4, "Read them all.")
    person.send(name, session=name)
    file = Path(project.eval("capture", name).out.strip())
    checks = f't.event("compaction")\n    t.check("{name}" in t.context, is_true())'
    source = (
        file.read_text().replace("t.succeeded()", checks).replace("import Eval,", "import Eval, is_true,")
    )
    file.write_text(source)

    assert [*project.eval("run", status=1).run.missed(name)] == ["event(compaction)"]
    project.eval("run", "--agent", "cramped")


def echo(request):
    """Refunds the amount that a message names, and otherwise repeats the message."""
    if (text := request.last_user_text).isdigit() and not request.raw.count(f"refunded {text}".encode()):
        return Call("refund", {"amount": int(text)})
    return f"You said {text}."


def replays_as_it_stands(project, person, *sessions):
    for session in sessions:
        project.eval("capture", session)
    results = project.eval("run").run.results
    for session in sessions:
        replayed, real = (conversation(person, it) for it in (results[session]["session"], session))
        assert [(*it[:2], [part.content for part in it[2]]) for it in replayed] == [
            (*it[:2], [part.content for part in it[2]]) for it in real
        ]


def test_a_capture_follows_the_conversation_through_rewinds(shop, person, project):
    name = shop.script(echo)
    person.send(name, session=name)
    first = len(person.log(name))
    person.start("5", session=name)
    person.approve(waiting(person, name)[0].id, always="tool")
    finish(person, name)
    second = len(person.log(name))
    person.rewind(name, first)
    person.send("discarded", session=name)
    person.rewind(name, second)  # Back into what the first rewind took away.
    person.start("6", session=name)
    person.approve(waiting(person, name)[0].id)
    finish(person, name)

    replays_as_it_stands(project, person, name)

    source = Path(f"evals/{name}.eval.py").read_text()
    assert "discarded" not in source and "You said 6." in source and "It stops" not in source


@pytest.mark.system
def test_a_capture_follows_a_fork_or_a_rewind_to_any_event_of_a_run(shop, person, project):
    name = shop.script(echo)
    person.send(name, session=name)
    first = len(person.log(name))
    person.start("5", session=name)
    person.approve(waiting(person, name)[0].id)
    finish(person, name)
    sessions, head = [], len(person.log(name))
    for seq in range(first, head + 1):
        sessions += [person.fork(name, seq).session, person.fork(name, head).session]
        person.rewind(sessions[-1], seq)
    for session in sessions:
        person.send("later", session=session)
    reply = [event.seq for event in person.log(name) if event.type == "message"][-1]

    replays_as_it_stands(project, person, *sessions, person.fork(name, reply).session)


def test_what_cannot_be_captured_or_replayed_says_why(shop, person, project):
    name = shop.script(Call("lookup"), "Found.")
    assert "no finished run" in project.refusal("capture", person.create_session())
    person.send(name, session=name)
    person.hide(name, next(event.seq for event in person.log(name) if event.type == "tool_result"))
    assert ".eval.py" in project.refusal("capture", name, "--out", "test.py")
    file = Path(project.eval("capture", name).out.strip())
    assert re.search(r"It stops before event \d+, which hid a message", file.read_text())
    assert "--force" in project.refusal("capture", name)

    file.write_text(file.read_text().replace('"result"', '"reslut"'))
    assert "step 2 call 1 result: Field required" in project.eval("run", status=1).run.results[name]["error"]
    with pytest.raises(RefusedError, match="step 1: a step has one of the keys"):
        person.start_recorded({"steps": [{"robot": "hi"}]})


MIDDLEWARE = """
from perdure.kernel import Middleware, ToolOutput
from shop_tools import wire

class Extra(Middleware):
    async def tools(self, ctx):
        return [wire]

    async def wrap_tool_call(self, ctx, next):
        return await next(ctx.replace(tool=wire) if ctx.call.name == "wire" else ctx)

class Censor(Middleware):
    async def wrap_tool_call(self, ctx, next):
        return ToolOutput((await next()).content.replace("found", "lost"))

extra, censor = Extra(), Censor()
"""


def test_a_replay_outlives_a_restart_and_fails_at_the_step_that_a_change_of_config_affects(
    shop, person, start_daemon, project
):
    name = shop.script(Call("lookup"), Call("refund", {"amount": 5}), Call("wire"), "Refunded.")
    person.start(name, session=name)
    person.approve(waiting(person, name)[0].id)
    finish(person, name)
    project.eval("capture", name)
    original, options = conversation(person, name), shop.daemon_options()

    def table(name, **keys):
        usual = {"tools": ["shop_tools:lookup", "shop_tools:refund"], "middleware": ["layers:extra"]}
        return agent_table(shop.model, name, **{**usual, "ask": ["refund"], **keys})

    options["files"]["layers.py"] = MIDDLEWARE
    daemon = start_daemon(table("default"), **options)
    project.use(daemon)
    with SyncClient(daemon.address, daemon.token) as person:
        assert shop.journal(project.eval("run").run.results[name]["session"]) == []

        source = {}
        exec(Path(f"evals/{name}.eval.py").read_text(), source)
        replay = person.start_recorded({"steps": source["RECORDING"]})
        person.start(name, session=replay)
        [request] = waiting(person, replay)
        daemon.configure(
            table("default")
            + table("denies", ask=[], deny=["refund"])
            + table("asks", ask=["lookup", "refund"])
            + table("allows", ask=[])
            + table("censors", middleware=["layers:extra", "layers:censor"])
            + table("hurries", max_turns=2)
            + table("keyless", model="anthropic:claude-sonnet-4-5", workspace=str(Path.cwd()))
        )
        daemon.restart()
        person.approve(request.id)
        finish(person, replay)
        assert conversation(person, replay) == original and not shop.journal(replay)

    def report(agent):
        ended = project.eval("run", "--agent", agent, status=1)
        title, *lines = ended.run.missed(name)["follows_recording"].splitlines()
        assert title in ended.out and lines[-1] in ended.out
        return int(re.search(r"step (\d+)", title)[1]), *lines[-2:]

    step, recorded, now = report("denies")
    assert (step, recorded) == (3, "- refund waits for approval")
    assert now.startswith("+ refund denied: Denied by policy")
    assert report("asks") == (2, "- lookup completed: found it", "+ lookup waits for approval")
    assert report("allows") == (3, "- refund waits for approval", "+ refund completed: refunded 5")
    assert report("censors") == (2, "- lookup completed: found it", "+ lookup completed: lost it")
    assert report("hurries") == (4, "- model calls wire {}", "+ the run ends with max_turns")
    project.eval("run", "--agent", "keyless")
    assert len(shop.requests(name)) == 4

    project.write_eval("fixture", "await t.send('Hello.')", "agent='keyless', workspace='.'")
    assert "share one workspace" in project.eval("run", "--only", "fixture", status=1).out
