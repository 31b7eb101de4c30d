import os

import pytest

from perdure.kernel import (
    FileChange,
    SessionCreated,
    ToolContext,
    WorkspaceChanged,
    tool_call,
)
from perdure.kernel.log.checkpointer import MemoryCheckpointer
from perdure.tools import Workspace, changes, files_at, session_folder, workspace_path
from tests.tools.helpers import Worker, files_in, make_files

LARGE = f"head -c {changes.FILE_BYTES_MAX + 1} /dev/zero > large"


@pytest.fixture
def replicas(tmp_path):
    """Two workers with one log and a disk each."""
    log = MemoryCheckpointer()
    template = make_files(tmp_path / "template", {"seed": "1", "gone": "2", ".git/HEAD": "main"})
    return [Worker(tmp_path / name, template=template, checkpointer=log) for name in "ab"]


async def logged(worker, session=None):
    return {
        path: change.content for path, change in files_at(await worker.agent.history(session=session)).items()
    }


async def record(worker, found, session="s"):
    await worker.agent.checkpointer.append(session, [WorkspaceChanged(found)])


async def test_a_session_that_uses_no_files_has_no_folder_and_no_extra_events(tmp_path):
    worker = Worker(tmp_path / "root")
    await worker.text("task_list")
    assert not (tmp_path / "root").exists()
    assert not await worker.events("workspace_changed") + await worker.events("run_stopping")


async def test_a_change_is_committed_with_the_result_of_its_call(tmp_path):
    batches = []

    class Log(MemoryCheckpointer):
        async def append(self, session, events, expected_head=None):
            batches.append([event.type for event in events])
            return await super().append(session, events, expected_head)

    await Worker(tmp_path, checkpointer=Log()).text("write_file", path="a", content="1")
    (batch,) = [batch for batch in batches if "workspace_changed" in batch]
    assert batch[:2] == ["workspace_changed", "tool_result"]


async def test_the_template_is_a_baseline_and_the_shells_changes_follow_it(replicas):
    worker = replicas[0]
    await worker.text("bash", command="rm gone; printf x > run; chmod +x run; ln -s seed link; touch seed")
    await worker.text("bash", command="true")
    baseline, git, changed = await worker.events("workspace_changed")
    assert (git.changes, git.git) == ((), (FileChange(".git/HEAD", b"main"),))
    assert (baseline.baseline, changed.baseline) == (True, False)
    assert baseline.changes == (FileChange("gone", b"2"), FileChange("seed", b"1"))
    assert changed.changes == (
        FileChange("gone", deleted=True),
        FileChange("link", link_target="seed"),
        FileChange("run", b"x", executable=True),
    )


async def test_ignored_files_are_left_out_unless_the_log_has_them_already(worker):
    await worker.text("write_file", path="old.log", content="1")
    make_files(worker.path, {".gitignore": "*.log\n", "d/.gitignore": "!keep.log\n"})
    await worker.text("bash", command="printf 2 | tee old.log new.log d/keep.log d/drop.log")
    files = await logged(worker)
    assert (sorted(files), files["old.log"]) == (
        [".gitignore", "d/.gitignore", "d/keep.log", "old.log"],
        b"2",
    )


async def test_files_beyond_the_limits_are_listed_once_without_content(worker, monkeypatch):
    monkeypatch.setattr(changes, "SCAN_BYTES_MAX", 5)
    await worker.text("bash", command=f"{LARGE}; printf 1234 | tee a b $'odd\\xff'")
    await worker.text("bash", command="true")
    (event,) = await worker.events("workspace_changed")
    assert {c.path: c.recorded for c in event.changes} == {
        "a": True,
        "b": False,
        "large": False,
        "odd\ufffd": False,
    }


async def test_too_many_files_are_noted_in_the_log(worker, monkeypatch):
    monkeypatch.setattr(changes, "FILES_MAX", 2)
    await worker.text("bash", command="touch b c d")
    assert sorted(await logged(worker)) == [changes.TOO_MANY, "b", "c"]
    await worker.text("bash", command="rm d")
    assert sorted(await logged(worker)) == ["b", "c"]


async def test_parallel_calls_leave_a_log_that_agrees_with_the_folder(worker):
    await worker.run(
        [tool_call("bash", command=f"echo {n} > f{n % 3}; rm -f f{(n + 1) % 3}") for n in range(8)]
    )
    assert await logged(worker) == files_in(worker.path)


async def test_a_users_own_tool_gets_the_folder_and_has_its_changes_recorded_even_if_it_fails(tmp_path):
    async def render(ctx: ToolContext):
        (await workspace_path(ctx)).joinpath("out").write_text("half")
        raise RuntimeError("no ink")

    worker = Worker(tmp_path, tools=[render])
    await worker.error("render")
    assert await logged(worker) == {"out": b"half"}


async def test_a_session_finds_its_files_on_each_replica_that_it_moves_to(replicas, monkeypatch):
    monkeypatch.setattr(session_folder, "_PAGE_EVENTS", 3)
    a, b = replicas
    await a.text(
        "bash", command="rm gone; mkdir d; echo true > d/run; chmod +x d/run; ln -s d/run link; echo f > e"
    )
    await b.text(
        "bash",
        command="set -e; ./link; test -e .git/HEAD; rm -r d e; echo b > d; mkdir e; echo g > e/f",
    )
    assert await a.text("read_file", path="d") == "b\n"
    assert (
        files_in(a.path)
        == files_in(b.path)
        == {".git/HEAD": b"main", "seed": b"1", "d": b"b\n", "e/f": b"g\n"}
    )
    assert len(await a.events("workspace_changed")) == 4


async def test_a_run_stops_where_the_log_lacks_a_file_until_it_is_copied_in(replicas):
    a, b = replicas
    await a.text("bash", command=LARGE.replace("large", "seed"))
    for _ in range(2):
        await b.run(tool_call("bash", command="touch ran"))
        assert b.outcome.stop_reason == "error"
        assert "the log lacks the content of seed" in b.outcome.error
    assert not (b.path / "ran").exists()
    await a.text("bash", command="test -s seed")
    make_files(b.path, {"seed": (a.path / "seed").read_bytes()})
    await b.text("bash", command="test -s seed")


async def test_a_large_file_of_the_template_is_no_obstacle_to_moving(replicas):
    a, b = replicas
    make_files(a.workspace.template, {"large": bytes(changes.FILE_BYTES_MAX + 1)})
    await a.text("glob")
    assert "large" in await b.text("glob")


async def test_a_change_whose_event_was_lost_is_recorded_by_the_next_call(tmp_path):
    class Log(MemoryCheckpointer):
        full = True

        async def append(self, session, events, expected_head=None):
            if self.full and any(isinstance(event, WorkspaceChanged) for event in events):
                raise OSError("the disk is full")
            return await super().append(session, events, expected_head)

    log = Log()
    with pytest.raises(OSError, match="full"):
        await Worker(tmp_path, checkpointer=log).text("write_file", path="a", content="1")
    log.full, restarted = False, Worker(tmp_path, checkpointer=log)
    await restarted.agent.resume()
    await restarted.text("bash", command="true")
    assert await logged(restarted) == {"a": b"1"}


@pytest.mark.parametrize(("hosted", "found"), [(True, "No files match."), (False, "a")])
async def test_a_reused_id_inherits_files_only_in_a_library(tmp_path, hosted, found):
    await Worker(tmp_path).text("write_file", path="a", content="1")
    worker = Worker(tmp_path)
    await worker.agent.checkpointer.append("s", [SessionCreated("agent")] * hosted)
    assert await worker.text("glob") == found


async def test_a_fork_starts_from_the_template_with_a_log_that_agrees(replicas):
    worker = replicas[0]
    await worker.text("bash", command="rm gone; touch made")
    worker.agent.session_id = await worker.agent.fork(len(await worker.agent.history()))
    assert await worker.text("glob") == "gone\nseed"
    assert await logged(worker) == {"gone": b"2", "seed": b"1"}


async def test_a_fork_that_is_restored_has_its_sources_files_on_any_replica(replicas):
    a, b = replicas
    await a.text("bash", command=f"echo 1 > made; {LARGE}")
    a.agent.session_id = b.agent.session_id = await a.agent.fork(len(await a.agent.history()), into="fork")
    events = await a.agent.history()
    assert await a.workspace.restore("default", "fork", events) == ["large"]
    await record(a, await a.workspace.scan("default", "fork", events), "fork")
    assert await a.text("read_file", path="made") == await b.text("read_file", path="made") == "1\n"


@pytest.mark.parametrize("to_start", [False, True])
async def test_restoring_takes_the_folder_back_and_other_replicas_follow(replicas, to_start):
    a, b = replicas
    await a.text("write_file", path="seed", content="edited")
    then = [] if to_start else await a.agent.history()
    await b.text("bash", command="rm gone; echo later | tee seed new")
    assert await a.workspace.restore("default", "s", then) == []
    await record(a, await a.workspace.scan("default", "s", await a.agent.history()))
    for worker in replicas:
        assert await worker.text("grep", pattern=".") == f"gone:1:2\nseed:1:{1 if to_start else 'edited'}"


async def test_files_can_be_put_before_the_first_run_and_removed_with_the_session(replicas):
    a, b = replicas
    await record(a, await a.workspace.put("default", "s", {"./d/in": b"x"}))
    with pytest.raises(ValueError, match="inside the workspace"):
        await a.workspace.put("default", "s", {"ok": b"", "../out": b""})
    assert await a.text("glob") == "d/in\ngone\nseed"
    assert await b.workspace.scan("default", "s", await a.agent.history()) == ()
    assert files_in(await b.workspace.prepare("default", "s", await a.agent.history())) == files_in(a.path)
    await a.workspace.remove("default", "s")
    assert os.listdir(a.path.parent) == []


async def test_a_named_folder_is_recorded_but_never_restored_or_removed(tmp_path):
    folder, log = make_files(tmp_path / "project", {"a": "1"}), MemoryCheckpointer()
    worker = Worker(tmp_path / "root", folder=folder, checkpointer=log)
    await worker.text("write_file", path="a", content="2")
    assert [event.baseline for event in await worker.events("workspace_changed")] == [True, False]
    make_files(folder, {"a": "by hand"})
    await Worker(tmp_path / "other", folder=folder, checkpointer=log).text("bash", command="true")
    with pytest.raises(ValueError, match="never restored"):
        await worker.workspace.restore("default", "s", [])
    await worker.workspace.remove("default", "s")
    assert files_in(folder) == {"a": b"by hand"}


def test_every_name_gets_a_folder_of_its_own_under_the_root(tmp_path):
    names = ["a", "A", "a/b", "a_b", "..", "", ".", "é", "x" * 999]
    paths = [Workspace(tmp_path).path(name, name) for name in names]
    assert len({str(path).lower() for path in paths}) == len(names)
    assert {path.resolve().parent.parent for path in paths} == {tmp_path.resolve()}
