"""Our providers pass the conformance suite, and broken ones do not."""

import asyncio
import contextlib
from dataclasses import replace

import pytest

from perdure.kernel.events import TextDelta
from perdure.kernel.testing import provider_suite
from perdure.kernel.testing.provider_suite import provider_conformance
from perdure.kernel.types.errors import ProviderError
from perdure.kernel.types.messages import Message
from perdure.kernel.types.model import ModelResponse
from perdure.providers import make_provider
from perdure.providers.local import server as local_server
from tests.providers.helpers import APIS, PRESETS
from tests.support.model_server import Call, Close, HttpError, Reply, Silence, StreamError


def scripted_reply(script):
    if script.ending == "refuse":
        return HttpError(script.status)
    endings = {"hang": [Silence()], "close": [Close()], "error": [StreamError(script.status)]}
    return Reply(
        *script.text,
        *(Call(call.name, call.arguments) for call in script.calls),
        *endings.get(script.ending, []),
        finish="length" if script.ending == "length" else None,
        input_tokens=script.usage.input_tokens,
        output_tokens=script.usage.output_tokens,
        cache_read_tokens=script.usage.cache_read_tokens,
    )


@pytest.mark.parametrize("case", provider_conformance)
@pytest.mark.parametrize("model", [*APIS, *PRESETS, "local"])
def test_our_providers_conform(model, case, model_server, monkeypatch):
    class ScriptedLocalServer(local_server.LocalServer):
        async def start(self):
            return model_server.base_url

    monkeypatch.setattr(local_server, "LocalServer", ScriptedLocalServer)

    def factory(script):
        model_server.script(scripted_reply(script))
        base_url = None if model == "local" else model_server.base_url
        return contextlib.aclosing(make_provider(model, base_url=base_url))

    case(factory)


class InMemory:
    """A provider that is right, apart from its one `flaw`."""

    id = "memory:model"

    def __init__(self, script, flaw=""):
        self.script, self.flaw = script, flaw

    async def stream(self, request):
        script, flaw = self.script, self.flaw
        if script.ending == "refuse":
            raise OSError() if flaw == "leaks its own errors" else ProviderError("No.", script.status)
        if script.ending == "hang" and flaw == "holds deltas back":
            await asyncio.Event().wait()
        for text in script.text[:: -1 if flaw == "reorders deltas" else 1]:
            yield TextDelta(text)
        if script.ending == "hang":
            with contextlib.suppress(*[asyncio.CancelledError] if "cancel" in flaw else []):
                await asyncio.Event().wait()
            if flaw == "ignores a cancel":
                await asyncio.Event().wait()
        if script.ending == "error":
            raise ProviderError("No.", None if flaw == "loses the status" else script.status)
        if script.ending == "close" and flaw != "accepts half a reply":
            raise ProviderError("Cut.", fault="connection")
        calls = script.calls[: 1 if flaw == "drops a call" else None]
        usage = replace(script.usage, input_tokens=20) if flaw == "leaves out cached tokens" else script.usage
        is_cut_off = script.ending == "length" and flaw != "hides a cut-off"
        finish_reason = "length" if is_cut_off else "tool_calls" if calls else "stop"
        for _ in range({"responds twice": 2, "never responds": 0}.get(flaw, 1)):
            yield ModelResponse(Message.assistant(*script.text, *calls), usage, finish_reason)


@pytest.mark.parametrize("case", provider_conformance)
async def test_a_case_runs_from_an_async_test_with_a_plain_or_async_factory(case):
    scripts = []

    async def factory(script):
        scripts.append(script)
        return InMemory(script)

    await case.run(InMemory)
    await case.run(factory)
    case(factory)
    assert scripts == [case.script] * 2


@pytest.mark.parametrize(
    ("flaw", "case_name"),
    [
        ("responds twice", "exactly_one_response"),
        ("never responds", "exactly_one_response"),
        ("reorders deltas", "deltas_come_in_order"),
        ("drops a call", "tool_calls"),
        ("leaves out cached tokens", "usage"),
        ("hides a cut-off", "cut_off"),
        ("holds deltas back", "cancelled"),
        ("ignores a cancel", "cancelled"),
        ("swallows a cancel", "cancelled"),
        ("leaks its own errors", "refused_request"),
        ("loses the status", "error_in_the_stream"),
        ("accepts half a reply", "ends_early"),
    ],
)
def test_the_suite_catches_a_broken_provider(flaw, case_name, monkeypatch):
    monkeypatch.setattr(provider_suite, "_CASE_TIMEOUT_S", 0.5)
    monkeypatch.setattr(provider_suite, "_CANCEL_TIMEOUT_S", 0.05)
    [case] = [case for case in provider_conformance if case_name in str(case)]
    with pytest.raises(AssertionError):
        case(lambda script: InMemory(script, flaw))
