"""A TCP proxy on loopback that drops, silences or redirects the connections to a test's own server."""

import asyncio
import contextlib
import threading

_SYNC = b"S\0\0\0\4"  # The last message of a statement. Postgres commits when it arrives.


class FaultProxy:
    """Listens on `port` and leads to `target_port`, which may be changed for new connections.

    It runs on a thread of its own, so its methods work from any thread, with or without an event loop.
    A silent connection passes nothing on in either direction, not even that one end has closed.
    """

    def __init__(self, target_port):
        self.target_port = target_port
        self.partitioned = False
        self._links = set()
        self._marker = None

    def url(self, database="postgres", user="postgres"):
        return f"postgresql://{user}@127.0.0.1:{self.port}/{database}"

    def cut(self):
        """Reset the open connections, which both ends notice at once."""
        self._on_its_thread(_Link.abort)

    def silence(self, sparing=None):
        """Silence the open connections, as a firewall does that forgets them. New ones work.

        Those that have ever sent the bytes `sparing` go on working.
        """
        self._on_its_thread(
            lambda link: None if sparing and sparing in link.opening else link.flowing.clear()
        )

    def partition(self):
        """Silence the open connections and every new one."""
        self.partitioned = True
        self.silence()

    def partition_in_commit(self, marker):
        """Partition once a statement that holds these bytes has run, but before it can commit."""
        self._marker = marker

    def heal(self, *, deliver=True):
        """End every fault. What was held back arrives late or, without `deliver`, never."""
        self.partitioned, self._marker = False, None
        if deliver:
            self._on_its_thread(lambda link: link.flowing.set())

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="fault-proxy", daemon=True)
        self._thread.start()
        starting = asyncio.start_server(self._serve, "127.0.0.1", 0)
        self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        self.port = self._server.sockets[0].getsockname()[1]
        return self

    def __exit__(self, *_):
        async def close():
            self._server.close()
            while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _on_its_thread(self, change):
        async def change_each():
            for link in self._links:
                change(link)

        asyncio.run_coroutine_threadsafe(change_each(), self._loop).result()

    async def _serve(self, from_client, to_client):
        link = _Link(to_client, silent=self.partitioned)
        self._links.add(link)
        try:
            with contextlib.suppress(OSError, asyncio.CancelledError):
                await link.flowing.wait()
                from_server, to_server = await asyncio.open_connection("127.0.0.1", self.target_port)
                link.ends.append(to_server)
                await asyncio.gather(
                    self._pump(link, from_client, to_server, is_request=True),
                    self._pump(link, from_server, to_client),
                )
        finally:
            self._links.remove(link)
            link.abort()

    async def _pump(self, link, reader, writer, is_request=False):
        with contextlib.suppress(OSError):
            while data := await reader.read(2**18):
                if is_request and len(link.opening) < 2**16:
                    link.opening += data
                if is_request and self._marker and self._marker in data and data.endswith(_SYNC):
                    writer.write(data.removesuffix(_SYNC))
                    data, self._marker, self.partitioned = _SYNC, None, True
                    for each in self._links:
                        each.flowing.clear()
                await link.flowing.wait()
                writer.write(data)
                await writer.drain()
        await link.flowing.wait()
        writer.close()


class _Link:
    def __init__(self, to_client, silent):
        self.ends = [to_client]
        self.opening = b""  # The first of what the client sent.
        self.flowing = asyncio.Event()
        if not silent:
            self.flowing.set()

    def abort(self):
        for end in self.ends:
            end.transport.abort()
        self.flowing.set()
