"""The commands as a person uses them, on a pseudo-terminal."""

import json
import re

import pytest

from tests.support.model_server import Call, Hold, Reply, wait_for

ASKED = "[y]es"
PASTE = "\x1b[200~{}\x1b[201~"


def test_run_asks_inline_takes_an_edit_and_ignores_keys_typed_beforehand(shop, terminal):
    hold = Hold()
    name = shop.script(
        Reply("Refunding", hold, Call("refund", {"amount": 5, "token": "a\u202eb"})),
        Call("ask_user", {"question": "Which colour?", "options": ["red", "green"]}),
        "Finished",
    )
    run = terminal("run", name, "--session", name)
    run.sees("Refunding")
    run.enter("y")
    hold.release()
    run.sees("amount: 5", ASKED)
    run.enter("e")
    run.sees("Arguments")
    run.enter('\x15{"amount": 5000, "token": ""}')
    run.sees("Refused", "Arguments")
    run.enter('\x15{"amount": 4, "token": ""}')
    run.sees("Which colour?", "Type your answer")
    run.enter("2")
    run.sees("Finished")

    assert run.ends() == 0
    assert shop.journal(name) == ["refund 4 0"] and "\u202e" not in run.shown
    assert "green" in shop.requests(name)[-1].tool_results[-1].content


def test_run_asks_for_a_subagent_and_notices_when_someone_else_answers(shop, terminal, elsewhere):
    child = shop.script(Call("refund", {"amount": 5}), "Refused")
    name = shop.script(Call("subagent", {"agent": "helper", "prompt": child}), "Finished")
    run = terminal("run", name, "--session", name, NO_COLOR="")
    run.sees("subagent helper", ASKED)
    elsewhere.deny(elsewhere.approvals(session=name)[0].id)
    run.sees("was denied by", "Finished")

    assert run.ends() == 0 and "\x1b[33m" in run.shown


def test_ctrl_c_leaves_run_but_not_the_run(shop, terminal, elsewhere):
    name = shop.script(Call("refund", {"amount": 5}))
    run = terminal("run", name, "--session", name)
    run.sees(ASKED)
    run.sendintr()
    run.sees(f"perdure cancel {name}")

    assert run.ends() == 130 and "\x1b[33m" not in run.shown
    assert elsewhere.session(name).status == "waiting"
    elsewhere.cancel(name)


def test_chat_streams_markdown_and_takes_steers_approvals_and_ctrl_c(shop, terminal, elsewhere):
    first, second = Hold(), Hold()
    name = shop.script(
        Reply(
            "Some **bold** <tag> &#8238;\x1b]0;x\x07\n\n",
            "- unfinished",
            first,
            Call("refund", {"amount": 5}),
        ),
        Reply("Thinking", second),
        "Heard you",
    )
    chat = terminal("chat", "--session", name)
    chat.sees("›")
    chat.enter(name)
    chat.sees("Some bold <tag> ⟨U+202E⟩⟨U+001B⟩]0;x", "unfinished")
    chat.enter("be brief")
    chat.sees("› be brief\r\n")
    chat.send("half a thou")
    chat.sees("thou")
    first.release()
    chat.sees("Send this line")
    chat.send("\x15")
    chat.sees("amount: 5", ASKED)
    chat.enter("y")
    chat.sees("was allowed by", "Thinking")
    chat.send("half a thou")
    chat.sees("thou")
    chat.sendintr()
    chat.sees("The run was cancelled")
    chat.enter("ght")
    chat.sees("› half a thought\r\n", "Heard you")
    elsewhere.send("typed elsewhere", session=name)
    chat.sees("› typed elsewhere", "Heard you")
    chat.enter("/exit")
    chat.sees(f"perdure chat --session {name}")

    assert chat.ends() == 0 and "\x1b]0;x" not in chat.shown
    assert shop.journal(name) == ["refund 5 0"] and "be brief" in shop.requests(name)[1].user_texts

    again = terminal("chat", "--session", name)
    again.sees("Some bold", "› typed elsewhere", "Heard you")
    again.send("\x1b[A\x1b[A")
    again.sees("thought")
    again.sendintr()
    again.sendeof()
    assert again.ends() == 0 and ASKED not in again.shown


def test_chat_and_commands_with_no_terminal_outlast_a_sigkill(shop, terminal, spawn, elsewhere):
    chatting, child = (shop.script(Call("refund", {"amount": 5}), "Refunded") for _ in range(2))
    piped = shop.script(Call("subagent", {"agent": "helper", "prompt": child}), "All done")
    run = spawn("run", piped, "--session", piped)
    inbox = spawn("approvals", "--watch", "--json", "--session", piped)
    chat = terminal("chat", "--session", chatting)
    chat.sees("›")
    chat.enter(chatting)
    chat.sees(ASKED)
    id = json.loads(inbox.stdout.readline())["id"]
    assert any(f"perdure approve {id}" in line for line in run.stderr)

    shop.daemon.kill()
    chat.sees("Lost the daemon")
    chat.enter("y")
    shop.daemon.start()
    elsewhere.approve(id)

    chat.sees("Reconnected", "Refunded")
    chat.enter("/exit")
    assert chat.ends() == 0 and shop.journal(chatting) == ["refund 5 0"]
    assert (run.stdout.read(), run.wait()) == ("All done\n", 0) and "Reconnected" in run.stderr.read()
    assert {"id": id, "status": "closed"}.items() <= json.loads(inbox.stdout.readline()).items()


def test_the_inbox_asks_about_each_request_as_it_arrives(shop, terminal, elsewhere):
    calls = [Call("refund", {"amount": amount}) for amount in (1, 2, 3)]
    name = shop.script(["Now \x1b]0;x\x07\x9b\u202e", *calls], "Finished")
    inbox = terminal("approvals", "--watch", "--session", name)
    inbox.sees("Waiting for requests")
    elsewhere.start(name, session=name)
    for amount, answer in enumerate(["/skip", "n too much", "y"], 1):
        inbox.sees(f"amount: {amount}", ASKED)
        inbox.enter(answer)
    inbox.sees("Waiting for requests")
    [skipped] = elsewhere.approvals(session=name)
    elsewhere.deny(skipped.id)
    wait_for(lambda: len(shop.requests(name)) == 2, "the model's second call")
    inbox.sendintr()

    assert inbox.ends() in (0, 130) and shop.journal(name) == ["refund 3 0"]
    assert "too much" in shop.requests(name)[-1].tool_results[1].content
    assert "Now ⟨U+001B⟩]0;x" in inbox.shown and not re.search("\x1b]|[\x07\x9b\u202e]", inbox.shown)


def test_delete_asks_first(shop, terminal, elsewhere):
    session = elsewhere.send(shop.script("Hello")).session
    delete = terminal("delete", session)
    delete.enter("y")  # Before the question.
    delete.sees("[y/N]")
    delete.enter("")

    assert delete.ends() == 1 and elsewhere.log(session)


def waiting(shop, elsewhere, *replies, count=1):
    """Start a session, and return its name and its requests."""
    name = shop.script(*replies, "Finished")
    elsewhere.start(name, session=name)
    wait_for(lambda: len(elsewhere.approvals(session=name)) == count, "the requests")
    return name, elsewhere.approvals(session=name)


def refunds(*amounts):
    return [Call("refund", {"amount": amount}) for amount in amounts]


@pytest.mark.system
def test_the_end_of_a_line_begun_before_a_request_does_not_answer_it(shop, terminal):
    hold = Hold()
    name = shop.script(Reply("Refunding", hold, *refunds(5)), "Finished")
    run = terminal("run", name, "--session", name)
    run.sees("Refunding")
    run.send("git log --onl")
    hold.release()
    run.sees("amount: 5", "›")
    run.enter("y")
    run.sees(ASKED)
    run.enter("n")

    assert run.ends() == 0 and shop.journal(name) == []


@pytest.mark.system
def test_pasted_lines_answer_nothing(shop, terminal, elsewhere):
    name, _ = waiting(shop, elsewhere, refunds(5))
    inbox = terminal("approvals", "--watch", "--session", name)
    inbox.sees(ASKED)
    for text in ("hello\ry\r", "y\rhello\r"):  # From a terminal that does not mark a paste.
        inbox.send(text)
        inbox.sees("none of them counts", ASKED)
    inbox.enter(PASTE.format("y\nhello\n"))
    inbox.sees("none of the choices", ASKED)
    inbox.enter("n")
    inbox.sees("Waiting for requests")

    assert shop.journal(name) == []


@pytest.mark.system
@pytest.mark.parametrize("typed", ["", "n it was alread"])
def test_an_answer_to_a_request_that_a_colleague_closed_does_not_reach_the_next(
    shop, terminal, elsewhere, typed
):
    name, (first, _) = waiting(shop, elsewhere, refunds(1, 2), count=2)
    inbox = terminal("approvals", "--watch", "--session", name)
    inbox.sees("amount: 1", ASKED)
    inbox.send(typed)
    inbox.sees(typed[-6:])
    elsewhere.deny(first.id)
    inbox.sees("was denied by admin")
    inbox.expect(r"Press Enter|amount: 2[^›]*›")
    inbox.enter("y")
    inbox.sees(ASKED)
    inbox.enter("n too much")
    wait_for(lambda: len(shop.requests(name)) == 2, "the model's second call")

    assert shop.journal(name) == [] and "too much" in shop.requests(name)[-1].tool_results[1].content


@pytest.mark.system
def test_a_refused_edit_is_kept_and_y_cannot_pass_it_over(shop, terminal, elsewhere):
    name, _ = waiting(shop, elsewhere, refunds(300))
    inbox = terminal("approvals", "--watch", "--session", name)
    inbox.sees(ASKED)
    inbox.enter("e")
    inbox.sees("Arguments")
    inbox.enter('\x15{"amount": 3')
    inbox.sees("Refused", "›")
    inbox.enter("y")
    inbox.sees("Refused", '{"amount": 3y')
    inbox.enter("\x7f}")
    wait_for(lambda: shop.journal(name), "the refund")

    assert shop.journal(name) == ["refund 3 0"]


@pytest.mark.system
@pytest.mark.parametrize("command", ["approvals --watch", "chat", "run"])
def test_a_retraction_is_shown_and_stops_an_answer_that_was_under_way(shop, terminal, elsewhere, command):
    child = shop.script(refunds(5), "Refused")
    prompt = f"{child} I checked with finance"
    name = shop.script(Call("subagent", {"agent": "helper", "prompt": prompt}), "Finished")
    screen = terminal(*command.split(), *[name] * (command == "run"), "--session", name)
    if command != "run":
        screen.expect("›|Waiting for requests")
        elsewhere.start(name, session=name)
    screen.sees("subagent helper", f"admin wrote: {name}", ASKED)
    screen.send("y")
    elsewhere.steer(name, "STOP, wrong order")
    screen.sees("had not read this when it asked, from admin", "STOP, wrong order")
    screen.enter("")
    screen.sees("Nothing was sent", ASKED)
    [request] = elsewhere.approvals(session=name)
    screen.enter("y")
    wait_for(lambda: shop.journal(request.session), "the refund")

    watch = terminal("watch", request.session)
    watch.sees(f"default (parent agent) › {prompt}")
    assert watch.ends() == 0 and "admin ›" not in watch.shown


@pytest.mark.system
def test_the_table_marks_a_retraction_and_approve_asks_about_it(shop, terminal, elsewhere):
    name, [request] = waiting(shop, elsewhere, refunds(5))
    elsewhere.steer(name, "STOP, wrong order")
    terminal("approvals", "--session", name).sees("approval*", "had not read")
    terminal("approvals", "--full", "--session", name).sees("amount: 5", "STOP, wrong order")

    for answer, status in (("", 1), ("y", 0)):
        assert elsewhere.approvals(session=name) == [request]
        approve = terminal("approve", request.id)
        approve.sees("STOP, wrong order", "[y/N]")
        approve.enter(answer)
        assert approve.ends() == status


@pytest.mark.system
def test_a_request_waits_for_the_line_that_is_being_typed_in_chat(shop, terminal, elsewhere):
    hold = Hold()
    name = shop.script(Reply("Asking\n\nnow", hold, Call("ask_user", {"question": "Delete it?"})), "Finished")
    chat = terminal("chat", "--session", name)
    chat.sees("›")
    chat.enter(name)
    chat.sees("Asking")
    chat.send("do not ever say ")
    chat.sees("say")
    hold.release()
    chat.expect("Send this line|Type your answer")
    chat.enter("yes")
    chat.sees("Delete it?", "│ do not ever say yes", "Type your answer")

    assert elsewhere.session(name).status == "waiting"
    chat.sendintr()  # Which also takes the queued line back.
    chat.sees("was withdrawn by admin", "The run was cancelled")
    chat.enter("hello")
    chat.sees("Finished")
    assert shop.requests(name)[-1].user_texts == [name, "hello"]


@pytest.mark.system
def test_input_that_a_cancel_left_queued_is_shown_and_can_be_withdrawn(shop, terminal, elsewhere):
    name, _ = waiting(shop, elsewhere, refunds(5))
    first, second, _ = (elsewhere.steer(name, text) for text in ("delete everything", "and more", "and this"))
    cancel = terminal("cancel", name)
    cancel.sees("still queued", f"#{first} admin › delete everything", f"perdure withdraw {name}")
    assert terminal("withdraw", name, "--seq", str(second)).ends() == 0
    assert [sent.text for sent in elsewhere.queued(name)] == ["delete everything", "and this"]

    wait_for(lambda: elsewhere.session(name).status == "idle", "the run's end")
    chat = terminal("chat", "--session", name)
    chat.sees("still queued", "delete everything", "/withdraw")
    chat.enter("/withdraw")
    chat.sees(f"#{first} was withdrawn")
    chat.enter("hello")
    chat.sees("Finished")
    assert shop.requests(name)[-1].user_texts == [name, "hello"]
