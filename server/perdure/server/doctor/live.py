"""`doctor --live`: a few small real calls to a model, through the same loop that an agent uses."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any

from perdure import kernel
from perdure.kernel import events as e
from perdure.server.doctor.findings import Finding

_RUN_TIMEOUT_S = 600.0
_TURNS_MAX = 3
_OTHER_CODEC = {"native": "json", "json": "native", "react": "json"}


async def try_model(model: kernel.ModelProvider, codec: kernel.ToolCallCodec) -> AsyncIterator[Finding]:
    """Ask for text, then for a tool call, and then send back any reasoning that came with it."""
    plain = _agent(model, codec)
    result = await _run(plain, "Say hello.")
    if result.stop_reason != "stop":
        yield Finding("live text", "fault", result.error or f"{model.id} gave no answer.")
        return
    yield _text_finding(model, result, await plain.history())

    choice = getattr(model, "tool_choice", None)
    if choice == "none":
        yield Finding("live tools", "skipped", f'{model.id} has tool_choice = "none".')
        return
    degrees = str(secrets.randbelow(20) + 11)  # So that the answer can only have come from the result.

    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        return f"{degrees} degrees"

    name = "get_temperature" if choice in (None, "auto", "required") else str(choice)
    agent = _agent(model, codec, kernel.define_tool(get_temperature, name=name))
    result = await _run(agent, "What is the current temperature in Oslo?")
    yield _tools_finding(agent, result, await agent.history(), degrees)
    if result.stop_reason == "stop":
        yield await _reasoning_finding(agent, result)


def _agent(
    model: kernel.ModelProvider, codec: kernel.ToolCallCodec, *tools: kernel.Tool
) -> kernel.Agent[Any]:
    return kernel.Agent(model, codec=codec, tools=tools, middleware=[kernel.retry(1)], max_turns=_TURNS_MAX)


async def _run(agent: kernel.Agent[Any], prompt: str) -> kernel.RunResult[Any]:
    try:
        async with asyncio.timeout(_RUN_TIMEOUT_S):
            return await agent.send(prompt)
    except TimeoutError:
        problem = f"{agent.model.id} did not finish in {_RUN_TIMEOUT_S:g} s. Check the server's load."
        return kernel.RunResult("", kernel.NO_USAGE, "error", error=problem)


def _text_finding(
    model: kernel.ModelProvider, result: kernel.RunResult[Any], log: Sequence[e.StoredEvent]
) -> Finding:
    doubts = _warnings(log)
    if not result.usage.total_tokens:
        doubts.append("It reports no usage, so max_tokens and max_cost_usd cannot stop it.")
    if not getattr(model, "context_window", None):
        doubts.append("Its window is unknown, so 32,000 tokens are assumed. Set context_window.")
    return Finding("live text", "warning" if doubts else "ok", " ".join([f"{model.id} answers.", *doubts]))


def _tools_finding(
    agent: kernel.Agent[Any], result: kernel.RunResult[Any], log: Sequence[e.StoredEvent], degrees: str
) -> Finding:
    model, codec = agent.model.id, agent.codec.name
    remedy = f'Try codec = "{_OTHER_CODEC.get(codec, "json")}", or a stronger model.'
    was_called = any(isinstance(event, e.ToolResult) and not event.is_error for event in log)
    if errors := [event for event in log if isinstance(event, e.ErrorEvent)]:
        problem = f"{model} wrote calls that cannot be read: {result.error}. {remedy}"
        return Finding("live tools", "fault", problem if errors[0].kind == "CodecError" else result.error)
    if not was_called or result.stop_reason != "stop":
        problem = "did not stop calling the tool" if was_called else "did not call the tool"
        return Finding("live tools", "fault", result.error or f"{model} {problem}. {remedy}")
    doubts = _warnings(log)
    if degrees not in result.text:
        doubts.append(f"Its answer ignored the result, which its chat template may drop. {remedy}")
    words = f"{model} calls a tool and is given its result, with the {codec} codec."
    return Finding("live tools", "warning" if doubts else "ok", " ".join([words, *doubts]))


async def _reasoning_finding(agent: kernel.Agent[Any], result: kernel.RunResult[Any]) -> Finding:
    model = agent.model.id
    has_reasoning = any(
        isinstance(block, kernel.OpaqueBlock) or (isinstance(block, kernel.ThinkingBlock) and block.signature)
        for message in result.messages
        for block in message.content
    )
    if not has_reasoning:
        return Finding("live reasoning", "skipped", f"{model} gave no reasoning to send back.")
    result = await _run(agent, "Thank you. Say goodbye.")
    if result.error:
        return Finding("live reasoning", "fault", result.error)
    repairs = _warnings(await agent.history(), "history_repaired")
    if refusals := [words for words in repairs if "reasoning is no longer sent" in words]:
        problem = f"{model} works only without its earlier reasoning. Update the gateway, if there is one."
        return Finding("live reasoning", "warning", f"{problem} {refusals[0]}")
    return Finding("live reasoning", "ok", f"{model} takes its reasoning back.")


def _warnings(log: Sequence[e.StoredEvent], code: str = "") -> list[str]:
    found = [event for event in log if isinstance(event, e.Diagnostic) and code in ("", event.code)]
    sentences = [f"{event.message.rstrip('.')}." for event in found if event.level != "info"]
    return list(dict.fromkeys(sentences))
