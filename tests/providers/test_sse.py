"""Our reader of server-sent events: against httpx's, and on the ways that a real reply's bytes arrive."""

import asyncio
import contextlib
import zlib

import httpx2
import pytest
from hypothesis import given, settings, strategies as st

from perdure.providers import sse
from tests.providers.helpers import CHAT, ask, chunk, each_api, failure
from tests.support.model_server import Reply

LINES = [
    "",
    "",
    "",
    "data: é☃",
    "data:x",
    "data:  y",
    "data",
    ": note",
    "event: ping",
    "event:error",
    "id: 1",
]
WHOLE = b'data: {"choices":[{"delta":{"content":"%b"},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'


@settings(max_examples=300, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(LINES), st.sampled_from(["\n", "\r\n", "\r"])), max_size=20),
    st.integers(1, 40),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
)
def test_it_finds_the_events_that_httpx_does_wherever_the_chunks_end(lines, size, bom):
    body = "".join(map("".join, lines)).encode() + b"data: cut off"
    headers, request = {"content-type": "text/event-stream"}, httpx2.Request("GET", "http://127.0.0.1")
    theirs = httpx2.EventSource(httpx2.Response(200, headers=headers, content=body, request=request))
    parser, body = sse.EventParser(), bom + body
    ours = [event for at in range(0, len(body), size) for event in parser.feed(body[at : at + size])]

    assert [(kind.decode() or "message", data.decode()) for kind, data in ours] == [
        (event.event, event.data) for event in theirs if event.data and event.event != "ping"
    ]


@pytest.mark.parametrize("piece", [b"x" * 10, b"data: xxx\n"], ids=["line", "lines"])
def test_an_event_that_never_ends_is_refused(monkeypatch, piece):
    monkeypatch.setattr(sse, "_EVENT_BYTES_MAX", 100)
    parser = sse.EventParser()
    with pytest.raises(ValueError, match="more than 100 bytes"):
        for _ in range(20):
            parser.feed(piece)


@contextlib.asynccontextmanager
async def serving(headers, body):
    async def answer(reader, writer):
        await reader.readuntil(b'"include_usage":true}}')
        writer.write(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n%b" % (headers, body))
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"


async def test_a_compressed_stream_is_read(connect):
    async with serving(b"content-encoding: gzip", zlib.compress(WHOLE % b"Hi", wbits=31)) as url:
        assert (await ask(connect(CHAT, base_url=url))).message.text == "Hi"


@pytest.mark.parametrize("text", [b"a\xff", b"a\\ud83d"], ids=["not UTF-8", "half a pair"])
async def test_text_that_is_not_unicode_is_marked(connect, text):
    async with serving(b"connection: close", WHOLE % text) as url:
        assert (await ask(connect(CHAT, base_url=url))).message.text == "a\ufffd"


async def test_a_body_that_is_cut_short_is_a_lost_connection(connect):
    async with serving(b"content-length: 9999", (WHOLE % b"Hi")[:30]) as url:
        error = await failure(connect(CHAT, base_url=url))
    assert error.fault == "connection" and "hung up" in str(error)


async def test_a_reply_that_never_ends_is_refused(connect, model_server, monkeypatch):
    monkeypatch.setattr(sse, "_EVENTS_PER_REPLY_MAX", 5)
    model_server.script(Reply(*[chunk(content="again")] * 10))
    assert "does not end" in str(await failure(connect(CHAT)))


@each_api
async def test_a_plain_stream_skips_the_sdks_iterators(connect, model_server, monkeypatch, model):
    """If this fails after an upgrade, `_direct_read` needs the SDK's new names."""
    found, direct_read = [], sse._direct_read
    monkeypatch.setattr(sse, "_direct_read", lambda http: found.append(direct_read(http)) or found[-1])
    model_server.script("Hi")
    assert (await ask(connect(model))).message.text == "Hi"
    assert len(found) == 1 and found[0]
