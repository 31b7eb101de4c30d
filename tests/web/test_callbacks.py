"""Callback URLs, as a third party meets them."""

import asyncio
import json

import httpx2
import pytest

from perdure.kernel import RefusedError, ToolError
from perdure.server.callbacks import Callbacks, CallbackTarget
from perdure.web.console import running_console
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type
from tests.support.shop_waits_fixtures import waiting

FORM = "application/x-www-form-urlencoded"


@pytest.fixture
async def client(courier):
    async with courier.daemon.client() as client:
        yield client


@pytest.fixture
async def http():
    async with httpx2.AsyncClient(timeout=60, trust_env=False, verify=False) as http:
        yield http


async def shipping(courier, client):
    """A session that waits for its callback, and the URL."""
    name = courier.script(Call("ship"), "Done.")
    await client.start(name, session=name)
    await waiting(client, name, "callback")
    return name, courier.journal(name)[0]


async def received(client, name):
    return json.loads(of_type(await finished(client, name), "tool_result")[0].content)[0]


async def test_the_first_post_is_committed_before_its_reply_and_a_repeat_gets_the_same(courier, client, http):
    name, url = await shipping(courier, client)
    assert url.startswith(f"{courier.url}/callbacks/")
    assert [(await http.request(method, url)).status_code for method in ("GET", "HEAD", "PUT")] == [405] * 3

    first, twin = await asyncio.gather(*(http.post(url, json={"parcel": 7}) for _ in range(2)))
    assert of_type(await client.log(name), "signal_received")
    assert await received(client, name) == {"parcel": 7}
    late = await http.post(url, json={"parcel": 8}, headers={"Host": "shop.example"})
    assert {(it.status_code, it.text) for it in (first, twin, late)} == {(200, '{"status":"accepted"}')}
    log = await client.log(name)
    assert len(of_type(log, "signal_received")) == 1
    assert url.rpartition("/")[2] not in repr(log) + courier.daemon.output


async def test_each_kind_of_body_reaches_the_tool(courier, client, http):
    async def posted(body, media_type):
        name, url = await shipping(courier, client)
        assert (await http.post(url, content=body, headers={"Content-Type": media_type})).status_code == 200
        return await received(client, name)

    bodies = [
        ('\ufeff{"a": "é"}\r\n', "application/json; charset=utf-8", {"a": "é"}),
        ('{"a": 1}', FORM, {"a": 1}),
        ("a=1&b=x+y&b=", FORM, {"a": "1", "b": ["x y", ""]}),
        ("<ok a='1'/>", "text/xml", "<ok a='1'/>"),
        ("", "application/json", None),
    ]
    found = await asyncio.gather(*(posted(body.encode(), media_type) for body, media_type, _ in bodies))
    assert found == [data for *_, data in bodies]


async def test_a_refused_post_does_not_use_the_url_up(courier, client, http):
    name, url = await shipping(courier, client)
    as_json = {"Content-Type": "application/json"}
    replies = [
        await http.post(url, content=b'{"cut": ', headers=as_json),
        await http.post(url, content=b"\xff\xfe"),
        await http.post(url, json="x" * 70_000),
        await http.post(url, content=b"\n" * 40_000 + b"."),  # As JSON it is twice as long.
        await http.post(url[:-3]),
        await http.post(f"{courier.url}/callbacks/{courier.daemon.token}"),
    ]
    assert [reply.status_code for reply in replies] == [400, 400, 413, 413, 404, 404]
    await http.post(url, json=1)
    assert await received(client, name) == 1


async def test_a_url_opens_nothing_else_reaches_no_fork_and_is_void_after_a_cancel(courier, client, http):
    name, url = await shipping(courier, client)
    async with courier.daemon.client(url.rpartition("/")[2]) as stranger:
        for attempt in (stranger.sessions, stranger.whoami, lambda: stranger.signal(name, "t")):
            with pytest.raises(RefusedError, match="needs the role"):
                await attempt()
    fork = (await client.fork(name, (await client.session(name)).head)).session
    await client.cancel(name)
    await finished(client, name)

    reply = await http.post(url)
    assert reply.status_code == 404 and name not in reply.text
    assert not of_type([*await client.log(name), *await client.log(fork)], "signal_received")


async def test_a_console_with_no_token_of_its_own_takes_callbacks(courier, client, http):
    name, url = await shipping(courier, client)
    async with running_console("127.0.0.1:0", courier.daemon.client) as elsewhere:
        assert (await http.post(url.replace(courier.url, elsewhere), json=5)).status_code == 200
    assert await received(client, name) == 5


def test_a_secret_holds_for_one_key_and_a_url_needs_an_address():
    target, ours = CallbackTarget("acme", "a.b:c@d", "f" * 32), Callbacks("key", "https://shop.example/x/")
    base, _, secret = ours.url(target).rpartition("/")
    assert (base, ours.verify(secret)) == ("https://shop.example/x/callbacks", target)
    assert Callbacks("another", "").verify(secret) is None
    assert [ours.verify(odd) for odd in (secret + "A", secret[:-1], "pc_", "pc_é", "pc_A")] == [None] * 5
    with pytest.raises(ToolError, match="Set public_url"):
        Callbacks("key", "").url(target)
