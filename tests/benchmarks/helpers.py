"""Servers that run in processes of their own beside a benchmark. Each prints its loopback port.

helpers http        a model that streams, and a collector that counts the spans of tool calls
helpers delay PORT  a proxy that holds everything bound for PORT back by 2 ms
"""

import asyncio
import json
import re
import selectors
import sys
import time
from collections import Counter

import uvloop

DELTAS_PER_S = 25
ADDED_DELAY_S = 0.002

_tool_spans = Counter()  # By the path that they were posted to. A GET of that path gives the count.


async def answer_http(reader, writer):
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", head)
            body = await reader.readexactly(int(length[1]) if length else 0)
            if b"/chat/completions" in head:
                await stream_reply(writer, int(json.loads(body)["messages"][-1]["content"]))
            elif (path := head.split()[1]).endswith(b"/v1/traces"):
                _tool_spans[path] += body.count(b"execute_tool lookup")
                reply = b"%d" % _tool_spans[path] if head.startswith(b"GET") else b""
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(reply), reply))
            else:
                writer.write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
    except (asyncio.IncompleteReadError, ConnectionError):
        writer.close()


async def stream_reply(writer, deltas):
    """Chat Completions chunks, as large as OpenAI's. The text of each is the time at which it was sent.

    They are written from timers, which cost less of the shared cores than a task that sleeps.
    """

    def framed(data):
        event = b"data: %b\n\n" % data
        return b"%x\r\n%b\r\n" % (len(event), event)

    def chunk(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        head = {"id": "chatcmpl-" + "x" * 29, "object": "chat.completion.chunk", "created": 1_700_000_000}
        fields = {**head, "model": "scripted", "system_fingerprint": "fp_0", "choices": [choice]}
        return json.dumps(fields).encode()

    def send(number):
        if transport.is_closing():
            ended.set_exception(ConnectionError())
            return
        transport.write(framed(template % (now := time.monotonic())))
        if number < deltas:
            loop.call_later(began + (number + 1) / DELTAS_PER_S - now, send, number + 1)
        else:
            ended.set_result(None)

    loop, transport = asyncio.get_running_loop(), writer.transport
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n")
    began, template, ended = time.monotonic(), chunk({"content": "%.6f "}), loop.create_future()
    loop.call_later(1 / DELTAS_PER_S, send, 1)
    await ended
    writer.write(framed(chunk({}, "stop")) + framed(b"[DONE]") + b"0\r\n\r\n")


class Delay(asyncio.Protocol):
    """One side of a proxied connection. It passes what it receives to its `peer` after `delay_s`."""

    def __init__(self, delay_s, peer=None):
        self.delay_s, self.peer, self.transport = delay_s, peer, None

    def connection_made(self, transport):
        self.transport = transport
        if self.peer is None:
            transport.pause_reading()
            self._connecting = asyncio.create_task(self._connect())

    async def _connect(self):
        loop = asyncio.get_running_loop()
        _, self.peer = await loop.create_connection(lambda: Delay(0, self), "127.0.0.1", int(sys.argv[2]))
        self.transport.resume_reading()

    def data_received(self, data):
        asyncio.get_running_loop().call_later(self.delay_s, self.peer.transport.write, data)

    def connection_lost(self, error):
        if self.peer:
            asyncio.get_running_loop().call_later(self.delay_s, self.peer.transport.close)


async def serve(kind):
    if kind == "http":
        server = await asyncio.start_server(answer_http, "127.0.0.1", 0, backlog=2048)
    else:
        server = await asyncio.get_running_loop().create_server(lambda: Delay(ADDED_DELAY_S), "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


def precise_loop():
    """The timers of epoll and libuv round up to whole milliseconds. Those of select do not."""
    return asyncio.SelectorEventLoop(selectors.SelectSelector())


if __name__ == "__main__":
    with asyncio.Runner(
        loop_factory=precise_loop if sys.argv[1] == "delay" else uvloop.new_event_loop
    ) as runner:
        runner.run(serve(sys.argv[1]))
