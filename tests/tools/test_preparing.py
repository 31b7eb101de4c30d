"""A workspace's set-up command, and its instructions."""

import pytest

from perdure.kernel import noop_sandbox, tool_call
from perdure.kernel.log.checkpointer import MemoryCheckpointer
from perdure.tools import Setup, Workspace, WorkspaceInstructions, as_patch
from perdure.tools.definitions.instructions import CHARS_MAX
from tests.tools.helpers import GIT, Worker, files_in, make_files


async def test_the_set_up_runs_once_on_each_replica_and_never_runs_the_agents_edits(tmp_path):
    files = {".gitignore": "built", "setup.sh": "echo ok >> built; echo 1 > made"}
    template, log = make_files(tmp_path / "template", files), MemoryCheckpointer()
    setup = Setup("bash setup.sh", noop_sandbox())
    a, b = (Worker(tmp_path / it, template=template, setup=setup, checkpointer=log) for it in "ab")
    await a.run()
    assert as_patch(await a.agent.history()) == b""
    await a.text("bash", command="echo 'echo edited > built' > setup.sh; echo 2 > made")
    for worker in (a, b):
        assert await worker.text("bash", command="cat built made") == "ok\n2\n[exit code 0]"


@pytest.mark.parametrize(
    ("trouble", "words"), [("exit 3", "failed with exit code 3.\nbegun"), ("sleep 60", "stopped after 2 s")]
)
async def test_a_failed_set_up_ends_the_run_and_the_next_starts_afresh(tmp_path, trouble, words):
    setup = Setup(f"echo begun | tee -a half; test -e {tmp_path}/mended || {trouble}", noop_sandbox(), 2)
    worker = Worker(tmp_path / "root", setup=setup)
    await worker.run()
    assert (worker.outcome.stop_reason, worker.requests) == ("error", []) and words in worker.outcome.error
    assert await worker.workspace.scan("default", "s", []) == ()
    (tmp_path / "mended").touch()
    await worker.run()
    assert (worker.outcome.stop_reason, files_in(worker.path)) == ("stop", {"half": b"begun\n"})


async def test_a_move_and_a_restore_keep_what_the_set_up_did(tmp_path):
    template, log = make_files(tmp_path / "template", {"a": "1", "sample": "2"}), MemoryCheckpointer()
    setup = Setup(f'rm sample; git init -q; git add .; {GIT} commit -qm "$PWD"', noop_sandbox())
    a, b = (Worker(tmp_path / it, template=template, setup=setup, checkpointer=log) for it in "ab")
    look = "git log --format=%H; git status --short; ls"
    seen = await a.text("bash", command=f"echo 2 > a; {GIT} commit -qam 2; {look}")
    assert await b.text("bash", command=look) == seen
    await b.workspace.restore("default", "s", await b.agent.history())
    assert await b.text("bash", command=look) == seen
    await b.workspace.restore("default", "s", [])
    assert (b.path / "a").read_text() == "1" and not (b.path / "sample").exists()


def test_a_shared_folder_takes_no_set_up(tmp_path):
    with pytest.raises(ValueError, match="not one that sessions share"):
        Workspace(folder=tmp_path, setup=Setup("true", noop_sandbox()))


def instructed(tmp_path, files, **settings):
    template = make_files(tmp_path / "template", files)
    return Worker(tmp_path / "root", template=template, middleware=[WorkspaceInstructions()], **settings)


async def test_instructions_are_logged_and_change_only_between_runs(tmp_path):
    worker = instructed(tmp_path, {"AGENTS.md": "Één.\r\nTwo.\r\n".encode("utf-16")}, system="Code.")
    await worker.run(tool_call("bash", command="echo Three. > AGENTS.md"))
    await worker.run(tool_call("delete_file", path="AGENTS.md"))
    await worker.run()
    first, _, second, _, third = sent = [request.system for request in worker.requests]
    assert sent[:4] == [first, first, second, second] and third == "Code."
    assert first.startswith("Code.\n\n") and first.endswith("\n\nÉén.\nTwo.") and second.endswith("Three.")
    assert [event.system for event in await worker.events("configured")] == [third, first, second, third]


@pytest.mark.parametrize(
    ("target", "sent", "warned"),
    [
        ("inside", "Inside.", ""),
        ("long", "x\n[Only its first 32,000 characters are in the prompt.]", "Only its first"),
        ("../../../outside", "", "outside the workspace"),
        ("binary", "", "not text"),
        ("missing", "", "No such file"),
    ],
)
async def test_instructions_are_bounded_and_stay_in_the_workspace(tmp_path, target, sent, warned):
    (tmp_path / "outside").write_text("Secret.")
    worker = instructed(tmp_path, {"inside": "Inside.", "long": "x" * 10**6, "binary": b"\x89PNG\0\0\1\xff"})
    (tmp_path / "template/AGENTS.md").symlink_to(target)
    await worker.run()
    await worker.run()
    system = worker.requests[0].system
    assert system.endswith(sent) and bool(system) == bool(sent) and len(system) < CHARS_MAX + 200
    assert [warned in event.message for event in await worker.events("diagnostic")] == [True] * bool(warned)


async def test_a_template_without_instructions_costs_no_folder(tmp_path):
    worker = instructed(tmp_path, {"a": "1"})
    await worker.run()
    assert not worker.path.exists() and not await worker.events("custom")
