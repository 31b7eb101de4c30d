"""A TCP proxy on loopback, between a client and the test's own daemon, that fails on request."""

import asyncio
import contextlib


class Proxy:
    def __init__(self, target, idle_limit_s=None):
        self.connections = 0
        self._target = target.split(":")
        self._idle_limit_s = idle_limit_s
        self._writers = []
        self._mute = set()
        self._pumps = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._pumps)

    def cut(self):
        """Drop the open connections."""
        for writer in self._writers:
            writer.transport.abort()

    def mute(self):
        """On the open connections, requests still arrive but nothing comes back."""
        self._mute.update(self._writers)

    async def _serve(self, reader, writer):
        self._pumps.add(asyncio.current_task())
        self.connections += 1
        self._writers.append(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(*self._target)
            await asyncio.gather(
                self._pump(reader, far_writer), self._pump(far_reader, writer, self._idle_limit_s)
            )

    async def _pump(self, reader, writer, idle_limit_s=None):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await asyncio.wait_for(reader.read(65536), idle_limit_s):
                if writer not in self._mute:
                    writer.write(data)
                    await writer.drain()
