"""`perdure doctor --live` calls each model, and says what works and what to change."""

import pytest

from perdure.server.doctor import examine
from tests.support import model_refusals as refusals
from tests.support.daemon import agent_table
from tests.support.model_server import Call, HttpError, Thinking


def capable(request):
    if request.messages[-1].result:
        return f"It is {request.tool_results[-1].content}."
    return Call(request.tool_names[0], {"city": "Oslo"}) if "Oslo" in request.last_user_text else "Hello."


def thinking(request):
    return [Thinking("Hm.", "made up"), capable(request)]


@pytest.fixture
def doctor(tmp_path, model_server):
    async def run(script, more="", **keys):
        model_server.script(script)
        (tmp_path / "perdure.toml").write_text(
            agent_table(model_server, **{"context_window": 9000, **keys}) + more
        )
        findings = [
            it async for it in examine(tmp_path / "perdure.toml", live=True, data_dir=tmp_path / "data")
        ]
        return [f"{it.status}: {it.message}" for it in findings if it.check.startswith("live")]

    return run


def statuses(lines):
    return [line.partition(":")[0] for line in lines]


@pytest.mark.parametrize("model", ["openai:scripted", "openai-responses:scripted", "anthropic:scripted"])
async def test_a_capable_model_passes_in_four_calls(model, doctor, model_server):
    assert statuses(await doctor(thinking, model=model, system="Private.")) == ["ok", "ok", "ok"]
    assert len(model_server.requests) == 4
    assert model_server.requests[-1].messages[1].thinking and not model_server.requests[-1].system


async def test_a_fallback_is_tried_too_with_its_own_headers_and_fields(doctor, model_server, monkeypatch):
    monkeypatch.setenv("TEAM", "payments")
    spare = f"""
[models.spare]
model = "anthropic:spare"
base_url = "{model_server.base_url}"
headers = {{ X-Team = {{ env = "TEAM" }} }}
extra_body = {{ metadata = {{ user_id = "u1" }} }}
tool_choice = "refund"
"""
    lines = await doctor(capable, spare, fallback="spare")

    assert statuses(lines) == ["ok", "ok", "skipped", "warning", "ok", "skipped"]
    assert "Set context_window" in lines[3]
    seen = model_server.requests[-1]
    assert (seen.model, seen.headers["x-team"], seen.body["metadata"]) == (
        "spare",
        "payments",
        {"user_id": "u1"},
    )


@pytest.mark.parametrize(
    ("script", "expected", "words"),
    [
        (lambda _: HttpError(404, "No such model"), ["fault"], "Check the model's name"),
        (lambda _: "I cannot know.", ["ok", "fault", "skipped"], 'did not call the tool. Try codec = "json"'),
        (
            lambda it: Call(*it.tool_names, {"city": "Oslo"}) if it.tool_names else "Hi.",
            ["ok", "fault"],
            "did not stop",
        ),
        (
            lambda it: "Sunny." if it.tool_results else capable(it),
            ["ok", "warning", "skipped"],
            "ignored the result",
        ),
        (
            lambda it: refusals.stale_thinking(it) or thinking(it),
            ["ok", "warning", "warning"],
            "only without its earlier reasoning",
        ),
    ],
)
async def test_what_does_not_work_is_named_with_its_remedy(script, expected, words, doctor):
    lines = await doctor(script, model="anthropic:scripted")
    assert statuses(lines) == expected and words in "\n".join(lines)


async def test_tool_choice_with_a_text_codec_is_a_mistake_in_the_config(tmp_path, model_server):
    (tmp_path / "perdure.toml").write_text(agent_table(model_server, codec="json", tool_choice="required"))
    first = await anext(examine(tmp_path / "perdure.toml", data_dir=tmp_path / "data"))
    assert first.status == "fault" and "no effect with the json codec" in first.message
