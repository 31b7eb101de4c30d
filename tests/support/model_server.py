"""A model server on loopback that says what a test tells it to, in three wire APIs.

    def test_it(model_server):
        hold = Hold()
        model_server.script(Call("read_file", {"path": "a"}), Reply("It says", hold, " hello."))
        ...  # Point any of openai:, openai-responses: or anthropic: at model_server.base_url.
        hold.wait_until_reached()  # In an async test: await hold.reached()
        hold.release()
        assert model_server.wait_for_requests(2)[1].tool_results[0].content == "hello"

A reply is a `Reply`, an `HttpError`, `Overflow()`, one step (such as a `str` or a `Call`), a list of
steps, or a function from the request to any of these. `model_script` describes the steps.

On its own it prints its base URL and serves until it is ended:

    python -m tests.support.model_server [--port N] [--script MODULE:ATTRIBUTE] [TEXT...]
"""

import argparse
import asyncio
import contextlib
import inspect
import itertools
import json
import pkgutil
import socket
import threading
import traceback
from collections import deque
from types import SimpleNamespace

from tests.support.model_requests import Rejected, read_request
from tests.support.model_script import (
    WAIT_TIMEOUT_S,
    Call,
    Close,
    Hold,
    HttpError,
    Overflow,
    Pause,
    Raw,
    Reply,
    SeenRequest,
    Silence,
    StreamError,
    Thinking,
    by_turn,
    wait_for,
)
from tests.support.model_wires import WIRES

__all__ = [
    "Call",
    "Close",
    "Hold",
    "HttpError",
    "Overflow",
    "Pause",
    "Raw",
    "Reply",
    "ScriptedModel",
    "SeenRequest",
    "Silence",
    "StreamError",
    "Thinking",
    "by_turn",
]

_APIS = {"/chat/completions": "chat", "/v1/messages": "anthropic", "/v1/responses": "responses"}
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


class ScriptedModel:
    """The server. Use it in a `with` block, or call `start()` and `stop()`.

    `requests` holds every model request, unless `record` is off. `pages` maps any other path, such as
    `/api/ps`, to the JSON that it returns. `problems` lists requests that a real API would have refused
    and script functions that raised; the `model_server` fixture fails a test that leaves any.
    """

    def __init__(self, *replies, port=0, record=True):
        self.requests: list[SeenRequest] = []
        self.pages: dict[str, object] = {}
        self.problems: list[str] = []
        self._record = record
        self._ids = itertools.count(1)
        self._socket = socket.create_server(("127.0.0.1", port), backlog=1024)
        self.port = self._socket.getsockname()[1]
        self.base_url = f"http://127.0.0.1:{self.port}/v1"
        self.script(*replies)

    def script(self, *replies):
        """Replace the script: one reply for each request, in order. A function in last place repeats."""
        self._replies = deque(replies)
        return self

    def always(self, reply):
        """Give every request the same reply."""
        return self.script(reply if callable(reply) else lambda _: reply)

    def wait_for_requests(self, count, timeout_s=WAIT_TIMEOUT_S):
        """Block until `count` requests have come, and return all so far."""
        wait_for(lambda: len(self.requests) >= count, f"model request number {count}", timeout_s)
        return list(self.requests)

    async def received(self, count, timeout_s=WAIT_TIMEOUT_S):
        """`wait_for_requests` for an async test."""
        return await asyncio.to_thread(self.wait_for_requests, count, timeout_s)

    def start(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(ready)], daemon=True)
        self._thread.start()
        ready.wait(WAIT_TIMEOUT_S)
        return self

    def stop(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join(WAIT_TIMEOUT_S)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    async def _serve(self, ready):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._converse, sock=self._socket, backlog=1024)
        ready.set()
        await self._stopping.wait()
        server.close()

    async def _converse(self, reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        hung_up = (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*hung_up):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
                raw = await reader.readexactly(int(headers.get("content-length", 0)))
                path = (target := first.split()[1]).partition("?")[0]
                if api := next((api for ending, api in _APIS.items() if path.endswith(ending)), None):
                    await self._answer(
                        SeenRequest(api, json.loads(raw), raw, headers, target), reader, writer
                    )
                elif isinstance(page := self.pages.get(path), HttpError):
                    _send_whole(writer, page.status, {"error": {"message": page.message}})
                elif path in self.pages:
                    _send_whole(writer, 200, self.pages[path])
                else:
                    _send_whole(writer, 404, {"error": {"message": f"Nothing is served at {path}"}})

    async def _answer(self, request, reader, writer):
        wire = WIRES[request.api]
        reply = await self._choose_reply(request)
        reply = wire.overflow if isinstance(reply, Overflow) else reply
        if isinstance(reply, HttpError):
            wait = {} if reply.retry_after_s is None else {"Retry-After": f"{reply.retry_after_s:g}"}
            _send_whole(writer, reply.status, reply.body or wire.error_body(reply), reply.headers | wait)
            return
        if not isinstance(reply, Reply):
            reply = Reply(*reply) if isinstance(reply, list | tuple) else Reply(reply)
        writer.write(_STREAM_HEAD)
        try:
            await self._play(
                reply, wire(request, f"r{next(self._ids)}", _usage(reply, request)), reader, writer
            )
        except ConnectionError:
            request.disconnected = True
            raise
        writer.write(b"0\r\n\r\n")

    async def _choose_reply(self, request):
        try:
            read_request(request)
        except Rejected as error:
            request.rejected = str(error)
            self.problems.append(f"a real API would refuse the request: {error}")
            return HttpError(400, request.rejected)
        finally:
            # Taken before the request is on record, so that a waiting test may replace the script at once.
            replies = self._replies
            if self._record:
                self.requests.append(request)
        if not replies:
            return HttpError(400, "The scripted model has no reply left")
        reply = replies[0] if len(replies) == 1 and callable(replies[0]) else replies.popleft()
        try:
            while callable(reply):
                reply = reply(request)
                reply = await reply if inspect.isawaitable(reply) else reply
        except Exception as error:
            self.problems.append(traceback.format_exc())
            return HttpError(400, f"The script raised {error!r}")
        return reply

    async def _play(self, reply, wire, reader, writer):
        def send(events):
            if reader.at_eof() or writer.is_closing():
                raise ConnectionResetError
            data = b"".join(event if isinstance(event, bytes) else wire.encode(event) for event in events)
            if data:
                writer.write(b"%x\r\n%b\r\n" % (len(data), data))

        send(wire.start())
        for step in reply.steps:
            if reply.pace_s:
                await asyncio.sleep(reply.pace_s)
            match step:
                case str():
                    send(wire.text(step))
                case Thinking():
                    send(wire.thinking(step))
                case Call():
                    send(wire.call(step, f"model_call_{next(self._ids)}" if step.id is None else step.id))
                case Raw():
                    send([step.chunk])
                case Pause():
                    await asyncio.sleep(step.duration_s)
                case Hold():
                    step.arrivals += 1
                    while not step.released.is_set():
                        send([])
                        await asyncio.sleep(0.01)
                case StreamError():
                    return send(wire.error(step))
                case Close(abort=False):
                    return
                case Close():
                    raise ConnectionAbortedError
                case _:
                    self.problems.append(f"{step!r} is not a step of a reply")
            await writer.drain()
        send(wire.end(reply.finish))


def _usage(reply, request):
    cached = reply.cache_read_tokens + reply.cache_write_tokens
    written = "".join(
        step if isinstance(step, str) else getattr(step, "arguments", "") for step in reply.steps
    )
    return SimpleNamespace(
        input_tokens=max(len(request.raw) // 4, cached) if reply.input_tokens is None else reply.input_tokens,
        output_tokens=len(written) // 4 + 1 if reply.output_tokens is None else reply.output_tokens,
        cache_read_tokens=reply.cache_read_tokens,
        cache_write_tokens=reply.cache_write_tokens,
    )


def _send_whole(writer, status, body, headers=None):
    is_text = isinstance(body, str)
    data = (body if is_text else json.dumps(body)).encode()
    fields = {"Content-Type": "text/html" if is_text else "application/json", "Content-Length": len(data)}
    head = "".join(f"{name}: {value}\r\n" for name, value in (fields | (headers or {})).items())
    writer.write(f"HTTP/1.1 {status} Scripted\r\n{head}\r\n".encode() + data)


def main():
    parser = argparse.ArgumentParser(description="Serve a scripted model on loopback.")
    parser.add_argument(
        "text", nargs="*", help="the replies, by turn; the default repeats what the user said"
    )
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument(
        "--script", metavar="MODULE:ATTRIBUTE", help="a function, or a list of replies by turn"
    )
    args = parser.parse_args()
    script = pkgutil.resolve_name(args.script) if args.script else args.text
    script = script or (lambda request: f"You said: {request.last_user_text}")
    with ScriptedModel(
        script if callable(script) else by_turn(*script), port=args.port, record=False
    ) as model:
        print(model.base_url, flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()


if __name__ == "__main__":
    main()
