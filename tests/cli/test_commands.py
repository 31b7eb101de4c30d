"""The commands as a script uses them."""

import io
import json
import shlex
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from perdure.client import Client
from tests.support.daemon import PERDURE, free_port
from tests.support.model_server import Call, Close, Hold, HttpError, Reply, wait_for

HOSTILE = "a\x1b]0;title\x07b\x1b[2J\x9b\u202ec [bold]d[/bold]"


def waiting(elsewhere, session):
    wait_for(lambda: elsewhere.approvals(session=session), "a request")
    return elsewhere.approvals(session=session)[0]


def test_run_prints_only_the_reply_on_standard_output(shop, perdure):
    ended = perdure("run", shop.script(Call("deploy"), "Deployed."))

    assert ended.out == "Deployed.\n"
    assert "→ deploy" in ended.err and "Session s-" in ended.err


def test_the_text_of_a_failed_attempt_does_not_reach_a_pipe(shop, perdure):
    name, attempts = shop.script(), iter([Reply("Wro", Close()), Reply("Right")])
    shop._scripts[name] = lambda _: next(attempts)

    assert perdure("run", name).out == "Right\n"


def test_run_watch_and_log_print_the_same_stored_events_as_json(shop, perdure):
    name = shop.script(Reply("Hel", "lo"))
    ran = perdure("run", name, "--session", name, "--json").objects
    log = perdure("log", name, "--json").objects

    assert [event["seq"] for event in log] == list(range(1, len(log) + 1))
    assert ran == log[ran[0]["seq"] - 1 :] and (ran[-1]["type"], ran[-1]["text"]) == ("done", "Hello")
    assert perdure("watch", name, "--after", 3, "--json").objects == log[3:]
    assert "Hello" in perdure("watch", name).out
    assert len(perdure("log", name).out.splitlines()) == len(log)


def test_a_prompt_can_come_from_a_file_as_windows_saves_it(shop, perdure, monkeypatch):
    name = shop.script("Read")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"\ufeff{name} é\r\nmore".encode())))
    perdure("run", "-", "--session", name)

    assert shop.model.requests[-1].last_user_text == f"{name} é\nmore"


def test_a_prompt_may_start_with_a_hyphen_but_a_mistyped_option_is_not_sent(shop, perdure):
    name = shop.script("Read")
    perdure("run", f"- {name} has the list")

    assert shop.model.requests[-1].last_user_text == f"- {name} has the list"
    assert "--jsno" in perdure("run", "--jsno", status=2).err
    assert "-j" in perdure("run", "-j", status=2).err
    assert "--json" in perdure("cancel", name, "--reason", "--json", status=2).err


def test_an_approval_is_listed_edited_and_answered_only_once(shop, perdure, elsewhere):
    name = shop.script(Call("refund", {"amount": 3, "order": 9007199254740993}), "Done")
    assert perdure("run", name, "--session", name, "--detach").out == f"{name}\n"
    id = waiting(elsewhere, name).id

    [listed] = perdure("approvals", "--session", name, "--json").objects
    input = {"amount": 3, "order": 9007199254740993, "token": ""}
    wanted = {"id": id, "session": name, "tool": "refund", "input": input}
    assert wanted.items() <= listed.items()
    assert id in perdure("approvals").out and "order: 9007199254740993" in perdure("approvals", "--full").out
    assert "not a question" in perdure("answer", id, "no", status=1).err
    for wrong in ("", "{oops", "[1]"):
        assert "--input. Give a JSON object" in perdure("approve", id, "--input", wrong, status=2).err
    assert "leaves order to" in perdure("approve", id, "--input", '{"amount": 2}', status=1).err
    perdure("approve", id, "--input", json.dumps(listed["input"] | {"amount": 2}))
    assert "already allowed by" in perdure("deny", id, status=1).err
    perdure("watch", name)
    assert shop.journal(name) == ["refund 2 9007199254740993"]


def test_always_covers_the_same_call_and_a_denials_reason_reaches_the_model(shop, perdure, elsewhere):
    name = shop.script(*[Call("refund", {"amount": amount}) for amount in (1, 1, 2)], "Done")
    elsewhere.start(name, session=name)
    perdure("approve", waiting(elsewhere, name).id, "--always")
    perdure("deny", (denied := waiting(elsewhere, name)).id, "--reason", "- too much")
    shown = perdure("watch", name).out

    assert f"Request {denied.id}: refund" in shown and "perdure approve" not in shown
    assert shop.journal(name) == ["refund 1 0"] * 2
    assert "too much" in shop.requests(name)[-1].tool_results[-1].content


def test_cancel_reports_or_withdraws_queued_input_and_rewind_checks_the_head(shop, perdure, elsewhere):
    name = shop.script(Call("refund", {"amount": 1}), "Done")
    elsewhere.start(name, session=name)
    waiting(elsewhere, name)
    seq = elsewhere.steer(name, "delete everything")

    [queued] = perdure("cancel", name, "--json").objects[0]["queued"]
    assert (queued["seq"], queued["text"]) == (seq, "delete everything")
    perdure("watch", name)
    assert perdure("cancel", name, "--withdraw", "--json").objects[0]["queued"] == []
    assert "Nothing was left" in perdure("withdraw", name).out
    assert "read what is new" in perdure("rewind", name, "--to", 1, "--head", seq, status=1).err
    perdure("rewind", name, "--to", 1, "--head", elsewhere.session(name).head)


def test_a_prompt_to_a_waiting_run_is_said_to_be_queued(shop, perdure, elsewhere, spawn):
    name = shop.script(Call("refund", {"amount": 1}), "Done")
    elsewhere.start(name, session=name)
    waiting(elsewhere, name)
    _, err = spawn("run", "and hurry", "--session", name, "--until", "waiting").communicate()

    [queued] = elsewhere.queued(name)
    assert f"your message is queued as #{queued.seq}." in err
    elsewhere.cancel(name, withdraw=True)


def test_a_long_request_whose_session_goes_while_it_is_listed_is_left_out(
    shop, perdure, elsewhere, monkeypatch
):
    name = shop.script(Call("refund", {"amount": 1}), "Done")
    elsewhere.start(name, session=name)
    waiting(elsewhere, name)
    whole_request = Client.whole_request

    async def just_too_late(client, request):
        await client.delete(name)
        return await whole_request(client, replace(request, event=replace(request.event, full_bytes=2**20)))

    monkeypatch.setattr(Client, "whole_request", just_too_late)
    assert perdure("approvals", "--session", name, "--json").objects == []


def test_a_question_is_answered_with_text(shop, perdure, elsewhere):
    name = shop.script(Call("ask_user", {"question": "Which colour?"}), "Done")
    elsewhere.start(name, session=name)
    perdure("answer", waiting(elsewhere, name).id, "green")
    perdure("watch", name)

    assert "green" in shop.requests(name)[-1].tool_results[-1].content


def test_steer_and_cancel_reach_a_busy_run(shop, perdure):
    hold = Hold()
    name = shop.script(Reply("Well", hold))
    perdure("run", name, "--session", name, "--detach", "--json")
    hold.wait_until_reached()
    perdure("run", "more", "--session", name, "--if-busy", "reject", status=1)
    perdure("steer", name, "be brief")
    perdure("cancel", name)

    assert perdure("watch", name, "--json").objects[-1]["reason"] == "aborted"
    assert "be brief" in perdure("log", name).out
    assert "Nothing is running" in perdure("cancel", name).out


def test_sessions_are_listed_shown_forked_repaired_and_erased(shop, perdure):
    name = shop.script("One", "Two")
    perdure("session", "create", name)
    end = perdure("run", name, "--session", name, "--json").objects[-1]["seq"]
    perdure("run", "again", "--session", name)

    assert name in perdure("sessions").out
    assert perdure("sessions", "--search", name, "--json").objects[0]["runs"] == 2
    assert "idle" in perdure("session", "show", name).out
    assert perdure("fork", name, "--at", end, "--as", f"{name}-b").out == f"{name}-b\n"
    perdure("rewind", name, "--to", end)
    [state] = perdure("session", "state", name, "--json").objects
    assert [entry["message"]["content"][0]["text"] for entry in state["entries"]] == [name, "One"]
    perdure("hide", name, state["entries"][1]["seq"])
    assert "One" not in perdure("session", "state", name).out
    perdure("reconfigure", name, "--agent", "other")
    perdure("compact", name)
    assert perdure("delete", name, "--json").objects == [{"session": name}]
    perdure("log", name, status=1)
    assert "One" in perdure("log", f"{name}-b").out


def test_tasks_are_started_listed_followed_and_cancelled(shop, perdure):
    name = shop.script("Noted")
    perdure("run", name, "--session", name)
    quick = perdure("tasks", "start", name, "deploy").out.strip()
    slow = perdure("tasks", "start", name, "lookup", "--input", '{"gate": "never"}').out.strip()

    assert perdure("tasks", "watch", name, quick).out == "deployed\n"
    perdure("tasks", "cancel", name, slow)
    assert "cancelled" in perdure("tasks", "watch", name, slow, status=1).err
    assert [task["status"] for task in perdure("tasks", name, "--json").objects] == ["completed", "cancelled"]
    assert slow in perdure("tasks", "list", name).out


def test_a_token_is_made_used_and_revoked(shop, perdure, monkeypatch):
    secret = perdure("token", "create", "cli-viewer", "--role", "view").out.strip()
    assert "cli-viewer" in perdure("token", "list").out
    with monkeypatch.context() as viewer:
        viewer.setenv("PERDURE_TOKEN", secret)
        assert perdure("whoami", "--json").objects[0]["name"] == "cli-viewer"
        assert "refund" in perdure("agents").out
        assert "perdure whoami" in perdure("run", "hello", status=1).err
    perdure("token", "revoke", "cli-viewer")
    monkeypatch.setenv("PERDURE_TOKEN", secret)
    assert "PERDURE_TOKEN" in perdure("whoami", status=1).err


def test_each_expected_failure_is_one_line_with_its_cause(shop, perdure, monkeypatch):
    assert "helper" in perdure("run", "hello", "--agent", "nobody", status=1).err
    assert "no luck" in perdure("run", shop.script(HttpError(400, "no luck\nat all")), status=1).err
    assert "perdure approvals" in perdure("approve", "invented", status=1).err
    assert "needs a terminal" in perdure("chat", status=1).err
    assert "`sessions`" in perdure("sesions", status=2).err
    assert "perdure fork --help" in perdure("fork", "s", status=2).err
    assert "'world' is one argument too many" in perdure("run", "hello", "world", status=2).err
    assert "Name a command first" in perdure("--json", "sessions", status=2).err
    assert "--session" in perdure("run", "hello", "--session", "", status=2).err
    assert "--as" in perdure("fork", "s", "--at", 1, "--as", "", status=2).err
    assert "--max-tokens" in perdure("reconfigure", "s", "--max-tokens", -1, status=2).err
    assert "--after" in perdure("watch", "s", "--after=-1", status=2).err
    monkeypatch.setenv("PERDURE_SERVER", f"127.0.0.1:{free_port()}")
    assert "perdure serve" in perdure("sessions", status=1).err


def test_control_sequences_never_reach_the_output_of_any_command(shop, perdure, elsewhere):
    name = shop.script(Reply(HOSTILE, Call("refund", {"amount": 1, HOSTILE: HOSTILE})), "Never mind")
    asking = shop.script(Reply(HOSTILE, Call("ask_user", {"question": HOSTILE, "options": [HOSTILE, "b"]})))
    elsewhere.start(f"{asking} {HOSTILE}", session=asking)
    waiting(elsewhere, asking)

    printed = [perdure("run", name, "--session", name), perdure("approvals", "--full")]
    for command in (["watch", name], ["log", name], ["session", "state", name], ["sessions"], ["approvals"]):
        printed += [perdure(*command), perdure(*command, "--json")]
    printed.append(perdure("run", shop.script(HttpError(400, HOSTILE)), status=1))
    elsewhere.cancel(asking)

    for ended in printed:
        assert not set(ended.out + ended.err) & set("\x1b\x07\x9b\u202e")
    assert "⟨U+202E⟩c [bold]d[/bold]" in printed[0].out
    assert HOSTILE in [
        block.get("text") for o in printed[3].objects if "message" in o for block in o["message"]["content"]
    ]


def test_a_closed_pipe_is_quiet(shop, elsewhere, spawn):
    process = spawn("log", elsewhere.send(shop.script("Hello")).session, "--json")
    process.stdout.close()

    assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("agents --json >&-", 0, ""),
        ("agents >/dev/full", 1, "perdure: Cannot write: No space left on device.\n"),
    ],
)
def test_output_that_is_closed_or_full_gives_no_traceback(shop, words, status, said):
    command = f"{shlex.join(PERDURE)} {words}"
    buffered = shop.daemon.env | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, shell=True, env=buffered, capture_output=True, text=True)

    assert (done.returncode, done.stderr) == (status, said)


def test_ctrl_c_ends_the_reading_of_a_prompt(perdure, monkeypatch):
    def read(_):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("it would go on waiting for input")

    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=SimpleNamespace(read=read)))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        perdure("run", "-", status=130)
    finally:
        signal.signal(signal.SIGINT, before)


def modules_loaded_by(*arguments, **options):
    report = (
        "import atexit, sys, perdure.cli; atexit.register(lambda: print(*sys.modules)); perdure.cli.main()"
    )
    command = [sys.executable, "-c", report, *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout.split())


def test_help_loads_neither_the_client_nor_markdown():
    assert not modules_loaded_by("--help") & {"perdure.client", "perdure.kernel", "markdown_it"}


def test_a_client_command_loads_nothing_heavy(shop):
    loaded = modules_loaded_by("run", shop.script("Hello"), env=shop.daemon.env)

    heavy = {
        "perdure.server",
        "asyncpg",
        "openai",
        "pydantic",
        "prompt_toolkit",
        "opentelemetry",
        "rich.console",
    }
    assert "perdure.client" in loaded and not heavy & loaded
