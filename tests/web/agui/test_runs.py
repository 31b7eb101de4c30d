"""Messages in, events out, and requests that are repeated, dropped or wrong."""

import asyncio
import base64
import json

from perdure.web.agui import endpoint
from tests.support.daemon import eventually
from tests.support.model_server import Call, Close, Hold, HttpError, Reply, Thinking
from tests.support.shop_fixtures import finished, of_type, pending
from tests.web.agui.ui import Ui


def is_text(event):
    return event["type"] == "TEXT_MESSAGE_CONTENT"


async def test_a_conversation_streams_and_the_log_is_its_history(shop, client, chat, http):
    first = Reply(Thinking("Hm."), "Look", "ing 🔎", Call("lookup"), input_tokens=10, output_tokens=3)
    ui = chat(first, Reply("Found.", input_tokens=20, output_tokens=4), "Again.", "From afar.")

    end = await ui.run()

    assert end["outcome"] == {"type": "success"}
    assert (end["usage"][0]["inputTokens"], end["usage"][0]["outputTokens"]) == (30, 7)
    assert ui.seqs[-1] == (await client.session(ui.thread)).head
    conversation = ui.shown
    assert conversation == [
        ("user", ui.thread),
        ("reasoning", "Hm."),
        ("assistant", "Looking 🔎"),
        ("tool", "found it"),
        ("assistant", "Found."),
    ]

    ui.messages[-1]["content"] = "A forged answer."
    image = {"type": "data", "value": base64.b64encode(b"\x89PNG").decode(), "mimeType": "image/png"}
    await ui.say([{"type": "text", "text": "Half \ud83d"}, {"type": "image", "source": image}]).run()
    request = shop.requests(ui.thread)[-1]
    assert (request.messages[-2].text, request.messages[-1].images) == ("Found.", 1)

    await client.send("From the terminal.", session=ui.thread)
    reloaded = Ui(http, ui.thread)
    await reloaded.run()
    assert reloaded.shown[:5] == conversation
    assert reloaded.shown[-2:] == [("user", "From the terminal."), ("assistant", "From afar.")]
    await reloaded.run()
    assert reloaded.types == ["RUN_STARTED", "RUN_FINISHED"]
    assert (await client.session(ui.thread)).runs == 3

    assert (await Ui(http, f"{ui.thread}-new").run())["outcome"] == {"type": "success"}


async def test_hanging_up_cancels_nothing_and_a_retry_applies_once(shop, client, chat):
    hold = Hold()
    ui = chat(Call("lookup"), Reply("One 🙂 ", hold, "two."))

    await ui.run(until=is_text)
    await eventually(lambda: not any("_with_pauses" in repr(task) for task in asyncio.all_tasks()))
    await ui.run(until=lambda event: hold.release())
    await ui.run()

    assert ui.shown[1:] == [("assistant", ["lookup"]), ("tool", "found it"), ("assistant", "One 🙂 two.")]
    log = await finished(client, ui.thread)
    assert [done.reason for done in of_type(log, "done")] == ["stop"]
    assert not of_type(log, "steer") and len(shop.journal(ui.thread)) == 1


async def test_the_text_of_a_failed_attempt_is_taken_back(chat):
    hold = Hold()
    attempts = iter([Reply("Wrong", hold, Close(abort=True)), Reply("Right.")])
    ui = chat(lambda request: next(attempts))

    await ui.run(until=lambda event: is_text(event) and hold.release())

    assert "MESSAGES_SNAPSHOT" in ui.types
    assert ui.shown[1:] == [("assistant", "Right.")]


async def test_other_frontends_steer_and_cancel_and_a_failure_is_an_error(client, chat):
    ui = chat(Reply("So far", Hold()))
    running = asyncio.create_task(ui.run())
    await eventually(lambda: len(ui.messages) == 2)

    await client.steer(ui.thread, "Hurry.")
    await client.cancel(ui.thread)

    assert (await running)["outcome"] == {"type": "cancelled"}
    assert ui.shown[1:] == [("assistant", "So far"), ("user", "Hurry.")]

    end = await chat(HttpError(400, "No such model.")).run()
    assert (end["type"], end["code"]) == ("RUN_ERROR", "error") and "No such model." in end["message"]


async def test_a_thread_is_shown_as_the_model_saw_it(shop, client, http):
    task = shop.script("Checked.")
    calls = Call("refund", {"amount": 1}), Call("subagent", {"agent": "helper", "prompt": task})
    thread = shop.script(*calls, "Done.", "Regretted.")
    await client.start(thread, session=thread)
    [request] = await pending(client, thread)
    await client.steer(thread, "Hurry.")
    await client.withdraw(thread, await client.steer(thread, "Never mind."))
    await client.approve(request.id)
    kept = (await finished(client, thread))[-1].seq
    await client.send("A mistake.", session=thread)
    await client.rewind(thread, kept)
    [child] = await client.sessions(parent=thread)

    ui, child_ui = Ui(http, thread), Ui(http, child.id)
    await ui.run()
    await child_ui.run()

    assert [text for _, text in ui.shown[1:]] == [
        ["refund"],
        "refunded 1",
        "Hurry.",
        ["subagent"],
        "Checked.",
        "Done.",
    ]
    assert child_ui.shown == [("assistant", task), ("assistant", "Checked.")]
    assert child_ui.events[1]["name"] == "default"


async def test_bad_input_is_refused_in_one_line(client, chat, http, monkeypatch):
    ui = chat("Hello.")
    good = json.loads(ui.body())

    def saying(content):
        return json.dumps(good | {"messages": [{"id": "1", "role": "user", "content": content}]})

    def showing(**source):
        return saying([{"type": "image", "source": {"mimeType": "image/png", **source}}])

    monkeypatch.setattr(endpoint, "BODY_BYTES_MAX", 2_000_000)
    for body, status, words in [
        ("", 400, "not JSON"),
        (b"\xff\xfe\xfd", 400, "not JSON"),
        ("[" * 100_000, 400, "not JSON"),
        ("[]", 400, "not a RunAgentInput"),
        ('{"threadId": "t", "messages": []}', 400, "runId"),
        (json.dumps(good | {"threadId": ""}), 400, "threadId is empty"),
        (json.dumps(good | {"threadId": "a b"}), 400, "no session id"),
        (json.dumps(good | {"messages": [{}] * 50_001}), 400, "messages has 50001 entries"),
        (json.dumps(good | {"resume": [{}] * 1001}), 400, "resume has 1001 entries"),
        (saying(" "), 400, "empty"),
        (showing(type="url", value="http://localhost/cat.png"), 400, "`data`"),
        (showing(type="data", value="é!"), 400, "base64"),
        (saying("x" * 1_000_001), 429, "input_bytes"),
        (saying("x" * 2_000_000), 413, "over the limit"),
    ]:
        response = await http.post("/agui", content=body)
        assert (response.status_code, words in response.json()["message"]) == (status, True), response.text
    assert "nobody" in (await http.post("/agui/nobody", content=ui.body())).json()["message"]
    assert not await client.sessions(search=ui.thread, agent="default")

    assert "Hello." in (await http.post("/agui/other", content=b"\xef\xbb\xbf" + ui.body().encode())).text
    assert (await client.session(ui.thread)).agent == "other"


async def test_only_the_callers_token_counts_and_any_origin_may_show_one(
    shop, client, chat, http, monkeypatch
):
    monkeypatch.setenv("PERDURE_TOKEN", shop.daemon.token)
    ui = chat("Hello.")
    viewer = await client.create_token(f"viewer-{ui.thread}", ["view"])
    origin = {"Origin": "https://app.example"}

    for header, status in [("", 401), ("Bearer", 401), ("Bearer no", 401), (f"Bearer {viewer.secret}", 403)]:
        response = await ui.post(headers={"Authorization": header, **origin})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, "*")

    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = await http.options("/agui/default", headers=origin | asked)
    assert preflight.headers["access-control-allow-headers"] == "authorization"
    assert "access-control-allow-credentials" not in preflight.headers
    assert "Hello." in (await ui.post(headers=origin)).text
