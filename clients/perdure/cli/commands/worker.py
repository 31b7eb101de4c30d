"""`perdure worker`. It imports only what the client does."""

import asyncio
import contextlib
import importlib
import inspect
import logging
import operator
import os
import signal
import sys
from typing import Any

from perdure.cli.failures import CommandError
from perdure.client import Client, UnreachableError, Worker
from perdure.kernel import Tool
from perdure.kernel.internal import Lifespan, describe, is_adaptable, to_tool

_RETRY_S = 1.0

logger = logging.getLogger("perdure.worker")


async def worker(
    *tools: str, pool: str, concurrency: int = 10, drain_s: float = 30.0, name: str = "", lifespan: str = ""
) -> None:
    """Serve tools to the agents that list POOL/*, until SIGTERM or Ctrl-C.

    Args:
        tools: MODULE for its public functions and tools, or MODULE:ATTRIBUTE for one or a list of them.
        pool: The name under which agents find these tools.
        concurrency: How many calls to run at once.
        drain_s: How long calls may go on after the first signal. A second signal stops at once.
        name: What the console is to call this worker. By default, its host and process id.
        lifespan: MODULE:ATTRIBUTE of a function that opens what the tools get as ctx.deps.
    """
    if not tools:
        raise CommandError("Name a module with tools, as in: perdure worker billing --pool billing")
    sys.path.insert(0, os.getcwd())
    found = list({id(each): each for reference in tools for each in _find(reference)}.values())
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)

    def on_connection(online: bool) -> None:
        logger.warning("Reconnected." if online else "Lost the daemon. Reconnecting…")

    async with contextlib.AsyncExitStack() as stack, Client(on_connection=on_connection) as client:
        served = [_as_tool(each) for each in found]
        opened = await _open(lifespan, stack) if lifespan else None  # Once, however often it tries to join.
        serving = client.worker(
            served, pool=pool, name=name, concurrency=concurrency, drain_s=drain_s, lifespan=opened
        )
        await _until_signalled(
            serving, f"Serving {', '.join(tool.name for tool in served)} to the pool {pool}."
        )


async def _open(reference: str, stack: contextlib.AsyncExitStack) -> Lifespan:
    if not reference.partition(":")[2]:
        raise CommandError("Give --lifespan as MODULE:ATTRIBUTE, such as billing:lifespan.")
    found = _find(reference)
    try:
        await stack.enter_async_context(lifespan := Lifespan(*found))
    except Exception as error:
        raise CommandError(f"Cannot open the lifespan {reference}: {describe(error)}") from None
    return lifespan


async def _until_signalled(serving: Worker, greeting: str) -> None:
    async def greet() -> None:
        await serving.joined.wait()
        logger.info(greeting)

    def on_signal() -> None:
        if signals or not serving.joined.is_set():
            running.cancel()
        else:
            logger.info("Draining. Signal again to stop at once.")
            serving.drain()
        signals.append(True)

    signals: list[bool] = []
    running, greeter = asyncio.create_task(_once_reachable(serving)), asyncio.create_task(greet())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    await asyncio.wait([running])
    greeter.cancel()
    if not running.cancelled():
        running.result()


async def _once_reachable(serving: Worker) -> None:
    """A supervisor may well start it before the daemon."""
    told = False
    while True:
        try:
            return await serving.run()
        except UnreachableError as error:
            if not told:
                logger.warning("%s Waiting for it.", error)
            told = True
            await asyncio.sleep(_RETRY_S)


def _find(reference: str) -> list[Any]:
    name, _, attribute = reference.partition(":")
    try:
        module = importlib.import_module(name.removesuffix(".py"))
        value = operator.attrgetter(attribute)(module) if attribute else None
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
        why = f"there is no such module in {os.getcwd()}, or installed." if is_absent else describe(error)
        raise CommandError(f"Cannot load {reference}: {why}") from None
    if attribute:
        return list(value) if isinstance(value, list | tuple) else [value]
    listed = getattr(module, "__all__", None)
    values = [getattr(module, it) for it in listed or vars(module) if listed or not it.startswith("_")]
    # Whatever it has only imported, such as `os.remove`, must not become a tool.
    found = [it for it in values if _is_tool(it) and (listed or _origin(it) in (module.__name__, None))]
    # Nor must the bare function of a tool, which would lack that tool's need for approval.
    wrapped = [_function_in(it) for it in found if not inspect.isfunction(it)]
    found = [it for it in found if listed or not any(it is function for function in wrapped)]
    if not found:
        raise CommandError(
            f"{name} has no public function or tool of its own. Name one, as in {name}:refund."
        )
    return found


def _is_tool(value: object) -> bool:
    if inspect.isfunction(value) and inspect.isasyncgenfunction(inspect.unwrap(value)):  # It is a lifespan.
        return False
    is_ours = not isinstance(value, type) and isinstance(value, Tool)
    return inspect.isfunction(value) or is_ours or is_adaptable(value)


def _origin(value: object) -> str | None:
    function = _function_in(value)
    return function.__module__ if function else None


def _function_in(value: object) -> object:
    """The value, or the function that it is a tool for, wherever its framework keeps that."""
    inner = (getattr(value, name, None) for name in ("function", "coroutine", "func", "__wrapped__"))
    return next(filter(inspect.isfunction, (value, *inner)), None)


def _as_tool(value: Any) -> Tool:
    try:
        return to_tool(value)
    except Exception as error:
        name = getattr(value, "__name__", type(value).__name__)
        raise CommandError(f"{name} cannot be a tool: {describe(error)}") from None
