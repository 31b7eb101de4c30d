"""Sessions as result files."""

import asyncio
import json
import os
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace

import pytest

from perdure.evals import EvalError, follow_runs, record_sessions
from perdure.evals.reports.run_folder import write_run
from perdure.evals.results import Attempt
from tests.evals.results import Run
from tests.support.model_server import Call, HttpError, Thinking
from tests.support.shop_fixtures import finished, pending

SECRET = "sk-live0123456789abcdefghij"


async def test_every_kind_of_event_comes_from_a_real_one_and_the_same_log_gives_the_same_files(
    shop, client, tmp_path
):
    errand = shop.script("Found\u2028it.")
    name = shop.script(
        [Thinking("Hm."), Call("refund", {"amount": 5}), Call("refund", {"amount": 5000})],
        Call("ask_user", {"question": "Which?", "options": ["a", "b"]}),
        Call("subagent", {"agent": "helper", "prompt": errand}),
        Call("write_file", {"path": "notes/é.txt", "content": "kept\n"}),
        HttpError(400, "No more."),
    )
    await client.start(name, session=name)
    await client.approve((await pending(client, name))[0].id)
    await client.answer((await pending(client, name))[0].id, "b")
    log = await finished(client, name)

    first, again = [Run(await record_sessions(client, [name], tmp_path / out)) for out in ("a", "b")]
    assert first.texts | {"summary.json": ""} == again.texts | {"summary.json": ""}  # Which is dated.

    events = first.file(name, "events.json")
    assert {event["type"] for event in events} == {
        *("message", "action.called", "action.result", "subagent.called", "subagent.completed"),
        *("input.requested", "thinking", "error"),
    }
    statuses = {event["callId"]: event["status"] for event in events if event["type"] == "action.result"}
    assert [status for _, status in sorted(statuses.items())] == ["completed", "rejected", *["completed"] * 3]
    assert [event["request"]["action"] for event in events if "request" in event] == ["refund", "ask_user"]
    assert [line["seq"] for line in first.file(name, "transcript.jsonl")] == [event.seq for event in log]
    assert first.file(name, "diff.json")["generatedFiles"] == {"notes/é.txt": "kept\n"}
    assert first.file(name, "o11y.json")["filesModified"] == ["notes/é.txt"]
    [child] = [event.session for event in log if event.type == "subagent_started"]
    assert first.file(name, f"__subagents__/{child}/events.json")[-1]["text"] == "Found\u2028it."

    result, spans = first.results[name], first.file(name, "trace.json")
    assert (result["outcome"], result["verdict"], first.summary["errored"]) == ("errored", "failed", 1)
    assert result["usage"]["inputTokens"] == log[-1].usage.input_tokens > 0
    assert (spans[0]["startMs"], spans[0]["endMs"]) == (round(log[1].time * 1000), round(log[-1].time * 1000))
    assert {"invoke_agent helper", "execute_tool refund", "wait for a person"} < {it["name"] for it in spans}


async def test_no_file_holds_a_secret_unless_asked_to(shop, client, tmp_path):
    errand = shop.script(f"It is {SECRET}.")
    name = shop.script(
        [Thinking(SECRET), Call("write_file", {"path": "a.json", "content": '{"password": "hunter two"}'})],
        Call("write_file", {"path": ".env", "content": f"KEY={SECRET}\n"}),
        Call("read_file", {"path": ".env"}),
        Call("subagent", {"agent": "helper", "prompt": errand}),
        HttpError(400, f"Bad key {SECRET}"),
    )
    await client.send(f"{name} uses {SECRET}", session=name)

    masked = Run(await record_sessions(client, [name], tmp_path))
    changes = [it for line in masked.file(name, "transcript.jsonl") for it in line.get("changes", ())]
    everything = "".join([*masked.texts.values(), *(b64decode(it["content"]).decode() for it in changes)])
    assert len(changes) == 2 and SECRET not in everything and "hunter" not in everything

    plain = Run(await record_sessions(client, [name], tmp_path, redact=False))
    assert plain.file(name, "diff.json")["generatedFiles"][".env"] == f"KEY={SECRET}\n"


def attempt(id):
    return Attempt(id, "agent", "a:model", started_at=1_768_487_000.0)


def test_no_id_writes_outside_the_folder_or_over_another(tmp_path):
    ids = [
        "../../up",
        "/etc/x",
        "..",
        ".",
        "",
        "a\\..\\b",
        "nul\0",
        "x" * 999,
        "x" * 998,
        "d/" * 3000,
        "é",
        "ü",
    ]
    ids += ["Case", "case", "summary.json", "case/result.json", ".hidden", "lone\ud800"]
    twice = [replace(attempt("twice"), agent="../..", model="/m", number=number) for number in (0, 1)]

    run = Run(write_run([*map(attempt, ids), *twice], tmp_path / "deep" / "out"))

    assert all(path.is_relative_to(run.folder) for path in tmp_path.rglob("*") if path.is_file())
    assert len({result["artifactsDir"].lower() for result in run.summary["results"]}) == len(ids) + 2


def test_runs_that_end_in_the_same_second_get_a_folder_each(tmp_path):
    with ThreadPoolExecutor(6) as threads:
        folders = list(threads.map(lambda id: write_run([attempt(id)], tmp_path), "abcdef"))

    assert [[*Run(folder).results] for folder in folders] == [[id] for id in "abcdef"]
    assert sorted(tmp_path.iterdir()) == sorted(folders) and min(folders).name == "2026-01-15T14-23-20"


def test_a_run_folder_is_unseen_until_whole_and_a_full_disk_leaves_nothing(tmp_path, monkeypatch):
    seen = []

    def fsync(_):
        seen.append([path.name for path in tmp_path.glob("[!.]*")])
        if len(seen) == 4:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(EvalError, match="No space left"):
        write_run([attempt("a")], tmp_path)
    assert seen == [[]] * 4 and not [*tmp_path.iterdir()]


async def test_following_records_each_run_once_and_catches_up_after_being_away(shop, client, tmp_path):
    async def next_run(folders):
        run = Run(await anext(folders))
        [result] = run.results.values()
        return result["description"], [event["text"] for event in run.file(result, "events.json")]

    name = shop.script("One.", "Two.", "Three.", "Four.")
    await client.send(shop.script("Before anyone followed."))
    async with aclosing(follow_runs(client, tmp_path)) as folders:
        first = asyncio.create_task(next_run(folders))
        await client.send(name, session=name)
        assert await first == ("run 1", [name, "One."])
        with pytest.raises(EvalError, match="Another recorder"):
            await anext(follow_runs(client, tmp_path))

    await client.send("b", session=name)
    await client.send("c", session=name)
    async with aclosing(follow_runs(client, tmp_path)) as folders:
        assert await next_run(folders) == ("run 2", ["b", "Two."])
        assert await next_run(folders) == ("run 3", ["c", "Three."])
        await client.send("d", session=name)
        assert await next_run(folders) == ("run 4", ["d", "Four."])
    assert len([*tmp_path.glob("*/summary.json")]) == 4


def test_the_command_records_sessions_and_names_what_is_wrong(shop, person, project):
    session = person.send(shop.script("Hello.")).session

    folder = project.eval("record", session).out.strip()

    with open(f"{folder}/summary.json") as summary:
        assert json.load(summary)["passed"] == 1 and folder.startswith(".niceeval/")
    assert "nobody" in project.refusal("record", "nobody")
    assert "--follow" in project.refusal("record")
    assert "Cannot write" in project.refusal("record", session, "--out", f"{folder}/summary.json/below")
