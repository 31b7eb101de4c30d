"""Evals of tools that take steps, and wait for times, signals and callbacks."""

import re
import tempfile
from pathlib import Path

import pytest

from perdure.client import SyncClient
from tests.support.model_server import Call, by_turn, wait_for

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
SHIP = Call("ship", {"seconds": 3600, "topic": "rated"})
ORDER = """
    await t.send({name!r})
    t.waiting_for("shipped")
    t.called_tool("ship", status="pending")
    (await t.call_back("shipped", {{"parcel": 7}})).waiting_for("cool-off")
    (await t.move_clock(3000)).waiting_for("cool-off")
    (await t.move_clock(600)).waiting_for("rated")
    await t.signal("rated", 5)
    t.succeeded()
    t.check(t.waits, equals([]))
    t.check(t.tool_calls[0]["output"].replace(" ", ""), equals('[{{"parcel":7}},5]'))
"""


@pytest.fixture
def customer(courier, project):
    project.use(courier.daemon)
    with SyncClient(courier.daemon.address, courier.daemon.token) as client:
        yield client


def parked_at(client, session, kind):
    wait_for(lambda: [wait.kind for wait in client.session(session).waits] == [kind], f"a {kind}")


def conversation(client, session):
    return [(it.origin, it.message.text, it.message.tool_results) for it in client.state(session).entries]


def test_an_eval_calls_back_moves_the_clock_and_signals(courier, customer, project):
    name = courier.script(SHIP, "Shipped.")
    project.write_eval("order", ORDER.format(name=name))
    project.write_eval(
        "unrated",
        f"""
        await t.send({name!r})
        await t.call_back("shipped")
        await t.move_clock()
        await t.move_clock()
        t.called_tool("ship", status="failed")
        """,
    )
    project.write_eval(
        "early",
        f"""
        await t.signal("rated", 4)
        await t.send({name!r})
        await t.call_back("shipped")
        await t.move_clock()
        t.called_tool("ship", status="completed")
        """,
    )
    nap = courier.script(Call("sleep", {"seconds": 3600}), "Awake.")
    project.write_eval("steered", f"await t.send({nap!r})\n(await t.send('Wake up.')).succeeded()")
    project.write_eval("cancelled", f"await t.send({nap!r})\nassert not (await t.cancel()).waits")
    project.write_eval(
        "woken", f"(await t.signal('news', '{courier.script('Noted.')} ', wake=True)).succeeded()"
    )
    project.write_eval(
        "joined",
        f"""
        await t.signal("unused")
        await t.client.start_task(t.session, "ship", kind="joinable")
        (await t.send({courier.script("Waiting.", "Shipped.")!r})).waiting_for("shipped")
        (await t.call_back("shipped")).succeeded()
        """,
    )

    run = project.eval("run", "--strict", "--timeout", 60).run

    assert [it["name"] for it in run.file("order", "trace.json") if it["kind"] == "other"] == [
        "step charge",
        "step book",
        "wait for the callback shipped",
        "wait for the sleep cool-off",
        "wait for the signal rated",
    ]


def test_moving_the_clock_expires_an_approval(shop, person, project):
    name = shop.script(Call("refund", {"amount": 5}), "Nobody approved it.")
    body = f"await t.send({name!r})\nawait t.move_clock(60)\nt.succeeded()"
    project.write_eval("late", f"{body}\nt.not_called_tool('refund', status='completed')", "agent='hasty'")

    project.eval("run", "--strict", "--timeout", 60)


def test_a_run_that_still_waits_has_not_succeeded_and_a_miss_says_what_it_waits_for(
    courier, customer, project
):
    send = f"await t.send({courier.script(SHIP, 'Shipped.')!r})\n"
    project.write_eval("open", send + "t.succeeded()\nt.parked()\nt.waiting_for('rated')")
    project.write_eval("clock", send + "await t.move_clock()")
    project.write_eval("twice", send + "await t.call_back('shipped')\nawait t.call_back('shipped')")
    project.write_eval("meant", send + "t.waiting_for('shipped')")
    project.write_eval(
        "left", send + "t.waiting_for('shipped')\nawait t.call_back('shipped')\nt.not_called_tool('sleep')"
    )

    run = project.eval("run", "--timeout", 60, status=1).run

    assert run.results["meant"]["verdict"] == "passed"
    assert "but it waits for the sleep 'cool-off'" in run.missed("left")["not_left_waiting"]
    waits = "it waits for the callback 'shipped'"
    assert run.missed("open") == dict.fromkeys(["succeeded", "parked", "waiting_for(rated)"], waits)
    assert run.missed("clock") == {"move_clock": f"no wait has a deadline; {waits}"}
    assert run.missed("twice") == {
        "call_back(shipped)": "no such callback is open; it waits for the sleep 'cool-off'"
    }
    assert not any(customer.session(it["session"]).waits for it in run.results.values())


def test_a_session_that_waited_and_was_woken_replays_with_no_step_and_no_wait(courier, customer, project):
    name = courier.script(SHIP, "Shipped.", Call("sleep", {"seconds": 3600}), "Awake.", "Noted.")
    customer.signal(name, "ordered", f"{name} <mug>", wake=True, agent="default")
    parked_at(customer, name, "callback")
    with SyncClient(courier.daemon.address, courier.journal(name)[0].rpartition("/")[2]) as third_party:
        third_party.call_back({"parcel": 7})
    parked_at(customer, name, "sleep")
    customer.move_clock(name)
    customer.signal(name, "rated", 5)
    list(customer.watch(name, until_idle=True))
    customer.start("Rest.", session=name)
    parked_at(customer, name, "sleep")
    customer.signal(name, "returned", {"why": "chipped", "password": "hunter22"}, wake=True)
    customer.steer(name, "Wake up.")
    wait_for(lambda: sum(it.type == "done" for it in customer.log(name)) == 3, "the signal's run")

    project.eval("capture", name)
    assert "hunter22" not in Path(f"evals/{name}.eval.py").read_text()
    project.eval("run", "--timeout", 60)
    project.eval("capture", name, "--force", "--no-redact")
    for options in ([], ["--live"]):
        replay = project.eval("run", "--timeout", 60, *options).run.results[name]["session"]
        assert conversation(customer, replay) == conversation(customer, name)
        assert not {"step_started", "wait_started"} & {event.type for event in customer.log(replay)}

    file = Path(f"evals/{name}.eval.py")
    file.write_text(file.read_text().replace("chipped", "cracked", 1))
    missed = project.eval("run", "--timeout", 60, status=1).run.missed(name)
    assert '+ signal on returned: {"password": "[redacted]", "why": "cracked"}' in missed["follows_recording"]


def test_the_manual_s_eval_of_the_order_example_runs_on_a_temporary_daemon(
    project, model_server, open_dir, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(open_dir))
    monkeypatch.setenv("OPENAI_BASE_URL", model_server.base_url)
    model_server.always(by_turn(Call("order", {"item": "mug"}), "Delivered."))
    for file in ("shop.py", "perdure.toml"):
        project.write(file, (ROOT / "examples/orders" / file).read_text())
    manual = (ROOT / "docs/evals.md").read_text()
    project.write(*re.search(r"^# (evals/order.eval.py)\n(.*?)^```", manual, re.M | re.S).groups())

    run = project.eval("run", "--strict", "--timeout", 60).run

    assert "Shipped as parcel-7. The customer gave it 5 stars." in run.texts["order/events.jsonl"]
    assert len(Path("ledger.jsonl").read_text().splitlines()) == 3
