"""Runs llama-server for one model, from its first use until we stop or die."""

import asyncio
import json
import os
import secrets
import socket
import tempfile
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from perdure.machine import Child, SetupError
from perdure.providers.local.files import fetch, llama_server, naming_other_models

_HOST = "127.0.0.1"
_CONTEXT_WINDOW = 8192
_SMOLLM2_TEMPLATE = Path(__file__).with_name("smollm2_tools.jinja")
# As variables, these yield to the user's own and are ignored by a llama.cpp that lacks them.
_DEFAULT_ENV = {
    "LLAMA_ARG_CACHE_RAM": "1024",  # MiB of other sessions' prompts. Its own default is 8 GiB.
    "OMP_WAIT_POLICY": "PASSIVE",  # Threads that spin starve each other on a busy machine.
}
_LOAD_TIMEOUT_S = 600
_POLL_S = 0.1


class LocalServer:
    """A Chat Completions server on loopback for `model`, which is named as for `fetch`.

    Making one does nothing. Call `start` before each request, and send `api_key` as the bearer token.
    """

    def __init__(self, model: str | None = None) -> None:
        self.api_key = secrets.token_urlsafe(32)
        self.context_window = _CONTEXT_WINDOW
        """In tokens. `start` lowers it if the model was trained on fewer."""
        self._model = model
        self._child: Child | None = None
        self._base_url: str | None = None
        self._starting: asyncio.Task[str] | None = None

    async def start(self) -> str:
        """The base URL, ending in /v1, once the model is fetched and loaded. Raises `SetupError`.

        Returns at once if the server runs, and starts another, at a new URL, if it has died. Callers share
        one attempt, which goes on if they are cancelled.
        """
        if self._base_url and self._child and self._child.returncode is None:
            return self._base_url
        if self._starting is None or self._starting.done():
            self._starting = asyncio.create_task(self._launch())
            # A failure that nobody waited for is met again by the next caller.
            self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())
        starting = self._starting
        await asyncio.wait([starting])
        if starting.cancelled():
            raise SetupError("The local model was stopped while it was starting. Try again.")
        return starting.result()

    async def stop(self) -> None:
        """End the server, or a fetch that is under way. `start` may be called again."""
        if self._starting is not None and not self._starting.done():
            self._starting.cancel()
            await asyncio.wait([self._starting])
        await self._clean_up()

    async def _launch(self) -> str:
        await self._clean_up()
        weights = await fetch(self._model)
        with naming_other_models():
            port = _free_port()
            command = [await llama_server(), *_arguments(weights, port)]
            descriptor, log = tempfile.mkstemp(prefix="perdure-llama-", suffix=".log")
            os.close(descriptor)
            # On the command line, every user of the machine could read the key.
            env = {**_DEFAULT_ENV, **os.environ, "LLAMA_API_KEY": self.api_key}
            try:
                self._child = Child(command, log=Path(log), env=env)
                self.context_window = await self._wait_until_loaded(self._child, port)
            except BaseException:
                await self._clean_up()
                raise
            finally:
                os.unlink(log)  # It only explains a failure to load, and kill -9 must not leave it behind.
        self._base_url = f"http://{_HOST}:{port}/v1"
        return self._base_url

    async def _wait_until_loaded(self, child: Child, port: int) -> int:
        deadline = time.monotonic() + _LOAD_TIMEOUT_S
        while (window := await asyncio.to_thread(self._ask_context_window, port)) is None:
            if (status := await child.wait(_POLL_S)) is not None:
                output = child.last_output()
                errors = [line for line in output if "error" in line.lower()]
                cause = (errors[:1] or output[-1:] or ["it gave no reason; is memory short?"])[0]
                raise SetupError(f"llama-server ended with status {status} ({cause})")
            if time.monotonic() > deadline:
                raise SetupError(f"llama-server did not load the model within {_LOAD_TIMEOUT_S} s")
        return window

    def _ask_context_window(self, port: int) -> int | None:
        """None until the model is loaded."""
        try:
            with closing(HTTPConnection(_HOST, port, timeout=5)) as connection:
                connection.request("GET", "/props", headers={"Authorization": f"Bearer {self.api_key}"})
                return int(json.load(connection.getresponse())["default_generation_settings"]["n_ctx"])
        except (OSError, HTTPException, ValueError, KeyError):
            return None

    async def _clean_up(self) -> None:
        child, self._child, self._base_url = self._child, None, None
        if child is not None:
            await child.stop()


def _arguments(weights: Path, port: int) -> list[str | Path]:
    arguments: list[str | Path] = ["--model", weights, "--host", _HOST, "--port", str(port)]
    arguments += ["--ctx-size", str(_CONTEXT_WINDOW), "--parallel", "1", "--jinja", "--no-webui"]
    if "smollm2" in weights.name.lower():
        arguments += ["--chat-template-file", _SMOLLM2_TEMPLATE]
    return arguments


def _free_port() -> int:
    with socket.create_server((_HOST, 0)) as probe:
        return int(probe.getsockname()[1])
