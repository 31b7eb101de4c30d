"""The commands as a person uses them, on a pseudo-terminal."""

import json
import re

from tests.support.model_server import Call, Hold, Reply, wait_for

ASKED = "[y]es"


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
    run.enter('\x15{"amount": 5000}')
    run.sees("Refused", ASKED)
    run.enter("e")
    run.sees("Arguments")
    run.enter('\x15{"amount": 4}')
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
    chat.sees("amount: 5", ASKED)
    chat.enter("y")
    chat.sees("was allowed by", "Thinking")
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
    delete.sees("[y/N]")
    delete.enter("")

    assert delete.ends() == 1 and elsewhere.log(session)
