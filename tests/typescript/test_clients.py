"""The TypeScript client, its niceeval adapter and the official AG-UI client, against a real daemon.

The programs in `programs/` make assertions of their own.
"""

import asyncio
import json

import pytest

from tests.client.proxy import Proxy
from tests.server.replicas.test_relay import write_certificate
from tests.support.daemon import eventually, free_port
from tests.support.model_server import Call, Close, Hold, HttpError, Reply, Thinking
from tests.support.shop_fixtures import finished, of_type

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_the_docs_examples_each_complete_a_run_with_an_approval(app, web_shop):
    official = await app.run("docs-ag-ui", web_shop.daemon, CONSOLE_URL=web_shop.url)
    ours = await app.run("docs-typescript", web_shop.daemon)

    assert official.startswith("Allow refund with") and official.endswith("\nOrder 7 is refunded.\n")
    assert ours == "Order 7 is refunded.\nidle\n"
    async with web_shop.daemon.client() as client:
        sessions = await client.sessions(agent="support")
    assert [web_shop.journal(session.id) for session in sessions] == [["refund 40 7"]] * 2


async def test_the_official_client_accepts_reasoning_retries_edits_and_reloads(app, web_shop):
    hold = Hold()
    attempts = iter([Reply("Wrong", hold, Close(abort=True)), Reply("Refunded.")])
    first = Reply(Thinking("Hm."), "One moment.", Call("refund", {"amount": 40}))
    name = web_shop.script(first, lambda request: next(attempts))

    process = await app.start("official", web_shop.daemon, name, CONSOLE_URL=web_shop.url)
    async with asyncio.timeout(100):
        assert await process.stdout.readline() == b"saw the wrong text\n"
        hold.release()
        assert await process.wait() == 0

    assert web_shop.journal(name) == ["refund 30 0"]


async def test_a_stream_resumes_across_kills_with_no_gap_or_duplicate(app, web_shop):
    daemon, hold = web_shop.daemon, Hold()
    name = web_shop.script(Call("refund", {"amount": 5}), Reply("One 🙂 ", hold, "two."))
    items = []

    async def read_until(type):
        while not items or items[-1]["type"] != type:
            items.append(json.loads(await process.stdout.readline()))

    async with asyncio.timeout(200), Proxy(daemon.address) as proxy, daemon.client() as client:
        process = await app.start("follow", daemon, name, PERDURE_SERVER=proxy.address)
        await read_until("approvalRequest")
        await asyncio.to_thread(daemon.restart)
        await asyncio.to_thread(lambda: (daemon.stop(), daemon.start()))
        await client.approve(items[-1]["id"])
        await read_until("textDelta")
        await asyncio.to_thread(daemon.restart)
        await read_until("modelCallStart")
        await read_until("textDelta")
        connections = proxy.connections
        proxy.cut()  # The same attempt goes on, so the new stream repeats its text so far.
        await eventually(lambda: proxy.connections > connections)
        hold.release()
        await read_until("done")
        assert await process.wait() == 0
        log = await finished(client, name)

    assert [item["seq"] for item in items if "seq" in item] == [event.seq for event in log]
    last_attempt = of_type(log, "model_call_start")[-1].seq
    text = "".join(item["text"] for item in items if item.get("callSeq") == last_attempt)
    assert text in ("One 🙂 ", "One 🙂 two.")  # The last delta may give way to the stored message.
    assert (items[-1]["text"], web_shop.journal(name)) == ("One 🙂 two.", ["refund 5 0"])


async def test_a_command_whose_reply_is_lost_applies_once(app, web_shop):
    name = web_shop.script("Hello.")

    async with Proxy(web_shop.daemon.address) as proxy, web_shop.daemon.client() as client:
        process = await app.start("twice", web_shop.daemon, name, PERDURE_SERVER=proxy.address)
        async with asyncio.timeout(100):
            assert await process.stdout.readline() == b"connected\n"
            proxy.mute()
            process.stdin.close()
            await eventually(lambda: web_shop.requests(name))
            proxy.cut()
            assert await process.stdout.readline() == b"Hello.\n"
            assert await process.wait() == 0
        log = await client.log(name)

    assert len(of_type(log, "run_start")) == 1 and not of_type(log, "steer")


async def test_errors_name_their_cause_and_large_events_come_whole(app, web_shop):
    name = web_shop.script(Reply("x" * 300_000, Call("refund", {"amount": 5})), Reply(Hold()))

    await app.run("calls", web_shop.daemon, name, f"127.0.0.1:{free_port()}")

    assert not web_shop.journal(name)


async def test_mutual_tls_is_set_up_from_the_environment(app, own_shop, start_daemon, tmp_path):
    cert, key = write_certificate(tmp_path, "localhost", "perdure.test")
    options = own_shop.daemon_options(tls_cert=cert, tls_key=key, tls_client_ca=cert)
    daemon, name = start_daemon(own_shop.config(), **options), own_shop.script("Hello.")
    server = daemon.address.replace("127.0.0.1", "localhost")
    tls = {"PERDURE_TLS_CA": cert, "PERDURE_TLS_CERT": cert, "PERDURE_TLS_KEY": key}

    by_host = await app.run("follow", daemon, name, PERDURE_SERVER=server, **tls)
    by_name = await app.run("follow", daemon, own_shop.script("Hi."), PERDURE_TLS_NAME="perdure.test", **tls)

    assert [json.loads(it.splitlines()[-1])["text"] for it in (by_host, by_name)] == ["Hello.", "Hi."]


async def test_the_adapter_reports_turns_as_niceeval_defines_them(app, web_shop):
    child = web_shop.script(Call("refund", {"amount": 2}), "Child done.")
    opening = Reply(
        "On it.", Call("refund", {"amount": 1}), Call("lookup"), input_tokens=100, cache_read_tokens=60
    )
    name = web_shop.script(
        opening,
        Call("ask_user", {"question": "Which order?", "options": ["7", "8"]}),
        Call("subagent", {"agent": "helper", "prompt": child}),
        "All done.",
        HttpError(400, "No such model."),
    )
    abandoned = web_shop.script(Call("refund", {"amount": 3}), "Fine.")

    session = (await app.run("adapter", web_shop.daemon, name, abandoned)).strip()

    async with web_shop.daemon.client() as client:
        assert (await finished(client, session))[-1].reason == "aborted"
