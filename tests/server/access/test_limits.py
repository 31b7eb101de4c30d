"""Past a limit: the right status, the limit's name, and nothing applied."""

import asyncio
import re
from pathlib import Path

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor

from perdure.kernel import RefusedError
from perdure.kernel.core.limits import QUEUED_BYTES_MAX, QUEUED_INPUTS_MAX
from perdure.kernel.types.text import JSON_DEPTH_MAX
from perdure.server.api import checks
from perdure.server.api.listener import MESSAGE_BYTES_MAX
from perdure.server.config import LimitsConfig
from perdure.server.config.schedule_table import SCHEDULES_MAX
from perdure.v1.runs_pb2_grpc import RunServiceStub
from tests.server.access.rpcs import METHODS, request_for, request_type
from tests.support.model_server import Call, Reply
from tests.support.shop_fixtures import finished, pending

LIMITS = LimitsConfig()


def image(size=1):
    return {"media_type": "image/png", "data": bytes(size)}


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def test_the_documented_limits_are_the_real_ones():
    page = (Path(__file__).parents[3] / "docs/security.md").read_text().partition("## Limits")[2]
    documented = {
        name: int(n.replace(",", "")) for name, n in re.findall(r"^\| (.+?) \| ([\d,]+)", page, re.M)
    }
    assert documented == {
        "An id or a name": checks.ID_CHARS_MAX,
        "A reason": checks.SHORT_TEXT_CHARS_MAX["reason"],
        "A label or a search": checks.SHORT_TEXT_CHARS_MAX["label"],
        "Nesting of JSON": JSON_DEPTH_MAX,
        "Inputs queued in one session": QUEUED_INPUTS_MAX,
        "Their size together": QUEUED_BYTES_MAX,
        "Schedules of one tenant": SCHEDULES_MAX,
        "Files in one `PutFiles`": checks.FILES_MAX,
        "A recording": checks.RECORDING_BYTES_MAX,
        "One gRPC message": MESSAGE_BYTES_MAX,
    }


async def test_every_text_field_of_every_rpc_has_a_limit(shop, rpc, new_token):
    token = await new_token("admin")
    # No token opens these. tests/web/test_callbacks.py tries CallBack's limit with a callback's own secret.
    for name in (name for name in METHODS if not name.startswith(("Relay", "CallBack"))):
        for field in request_type(name).DESCRIPTOR.fields:
            if field.type == FieldDescriptor.TYPE_STRING and not field.is_repeated:
                most = checks.RECORDING_BYTES_MAX if field.name == "recording" else LIMITS.input_bytes
                outcome = await rpc(name, request_for(name, **{field.name: "x" * (most + 1)}), token)
                assert outcome.code == "RESOURCE_EXHAUSTED", (name, field.name)
                assert outcome.text.startswith(f"{field.name} has {most + 1}, over the limit of ")
    async with shop.daemon.client(token) as client:
        assert await client.sessions() == []


async def test_sizes_and_counts(shop, client, rpc):
    session = shop.script(Call("refund", {"amount": 1}), "Done.")
    await client.start(session, session=session)
    (request,) = await pending(client, session)
    head = (await client.session(session)).head

    for name, values, words in [
        ("Send", {"text": "é" * (LIMITS.input_bytes // 2 + 1)}, "input_bytes"),
        ("Run", {"images": [image(), image(LIMITS.image_bytes + 1)]}, "image_bytes"),
        ("Send", {"images": [image()] * (LIMITS.images + 1)}, "limit of 20 images"),
        ("Send", {"text": "Hi", "command_id": "c" * (checks.ID_CHARS_MAX + 1)}, "limit of 128 characters"),
        ("Send", {"images": [image(MESSAGE_BYTES_MAX)]}, str(MESSAGE_BYTES_MAX)),
        ("StartTask", {"tool": "lookup", "arguments": nested(JSON_DEPTH_MAX + 1)}, "64 levels"),
        ("Answer", {"id": request.id, "allow": True, "arguments": nested(100_000)}, "64 levels"),
        ("PutFiles", {"files": {str(n): b"" for n in range(checks.FILES_MAX + 1)}}, "limit of 10000 files"),
    ]:
        outcome = await rpc(name, request_for(name, session=session, **values))
        assert outcome.code == "RESOURCE_EXHAUSTED" and words in outcome.text, (name, outcome)

    async with client.converse(session) as talk:
        with pytest.raises(RefusedError, match="input_bytes"):
            await talk.send("x" * (LIMITS.input_bytes + 1))
    assert (await client.session(session)).head == head

    await asyncio.gather(*(client.steer(session, "And?") for _ in range(QUEUED_INPUTS_MAX)))
    outcome = await rpc("Steer", request_for("Steer", session=session, text="One too many."))
    assert outcome.code == "RESOURCE_EXHAUSTED" and "100 inputs are already queued" in outcome.text
    assert (await client.session(session)).head == head + QUEUED_INPUTS_MAX
    await client.delete(session)


async def test_what_is_just_at_a_limit_is_taken(shop, client, rpc):
    session, prompt = "s" * checks.ID_CHARS_MAX, shop.script("Done.")
    await client.start(prompt, session=session)
    await finished(client, session)

    task = request_for("StartTask", session=session, tool="lookup", arguments=nested(JSON_DEPTH_MAX))
    assert (await rpc("StartTask", task)).code == "OK"
    images = [image()] * LIMITS.images
    full = request_for("Send", session=session, text="x" * LIMITS.input_bytes, images=images)
    assert (await rpc("Send", full)).code == "OK"
    await client.delete(session)


async def test_a_budget_too_large_to_log_is_refused_and_the_session_goes_on(shop, client):
    session = shop.script(Reply(Call("lookup", {}), input_tokens=2000), "Done.")
    await client.start(session, session=session, agent="frugal")
    (request,) = await pending(client, session)

    for caps in ({"max_tokens": 2**63}, {"max_cost_usd": 10**400}):
        with pytest.raises(RefusedError, match="a cap must be"):
            await client.approve(request.id, input=caps)
    await client.approve(request.id, input={"max_tokens": 2**63 - 1})
    assert (await finished(client, session))[-1].reason == "stop"


async def test_a_viewer_that_stops_reading_and_then_leaves_is_no_error(shop, client):
    session = shop.script("Done.")
    await client.send(session, session=session)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]  # A window that stays small.
    with grpc.insecure_channel(shop.daemon.address, options) as channel:
        metadata = [("authorization", f"Bearer {shop.daemon.token}")]
        watch = RunServiceStub(channel).Watch
        streams = [watch(request_for("Watch", session=session), metadata=metadata) for _ in range(3)]
        assert all(map(next, streams))
        for _ in range(6):
            await client.send("x" * 60_000, session=session)
        assert all(stream.cancel() for stream in streams)
    await client.send("Still there?", session=session)  # The fixture fails the test on any traceback.
