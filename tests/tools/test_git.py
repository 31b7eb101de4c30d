"""Patches, and commits that follow a session, judged by git itself."""

import random
import shutil

import pytest

from perdure.kernel import FileChange, RefusedError, WorkspaceChanged, store_events
from perdure.kernel.internal import fork_session
from perdure.kernel.log.checkpointer import MemoryCheckpointer
from perdure.tools import as_events, as_patch, changes
from perdure.tools.git import diff
from tests.tools.helpers import GIT, Worker, files_in, make_files, shell

TREE = "git init -q; git add -A; git write-tree"
STATE = "git fsck --strict --no-dangling; git log --all --format='%H %d'; git status --short; git stash list"


@pytest.fixture
def template(tmp_path):
    folder = make_files(tmp_path / "template", {"a": "1\n", "gone": "2\n"})
    shell(folder, f"git init -q; git remote add o https://u:hunter2@x.invalid; git add .; {GIT} commit -qm 1")
    return folder


def replicas(tmp_path, template):
    log = MemoryCheckpointer()
    return [Worker(tmp_path / name, template=template, checkpointer=log) for name in "ab"]


async def test_git_applies_every_kind_of_change(tmp_path):
    names = ["empty", "mode", "gone", "to-link", "to-folder", "d/f", 'sp ace "é\t\\', "same", "bare"]
    files = dict.fromkeys(names, "x") | {
        "empty": "",
        "crlf": "a\r\nb\r\n\x0c\r",
        "bin": b"\0\1",
        "l1": b"\xe9\n",
    }
    template = make_files(tmp_path / "template", files)
    worker = Worker(tmp_path / "root", template=template)
    await worker.text(
        "bash",
        command="""rm -r empty gone to-link to-folder d; chmod +x mode bin; ln -s same to-link; echo y > same
        mkdir to-folder; echo z | tee to-folder/f d sp* 'new one'; touch 'new empty'; echo >> bare
        sed -i s/b/c/ crlf; head -c 5000 /dev/urandom >> bin; printf '\\xe8' >> l1; printf '\\0' > new.bin""",
    )
    await worker.text("bash", command="printf x > same")
    patch, before = as_patch(await worker.agent.history()), shell(template, TREE)

    assert b"a/same" not in patch
    assert shell(template, f"git apply; {TREE}", patch) == shell(worker.path, TREE) != before
    assert shell(template, f"git apply -R; {TREE}", patch) == before


@pytest.mark.parametrize("lines_max", [20_000, 5])
def test_git_applies_random_edits_also_where_matching_gives_up(tmp_path, monkeypatch, lines_max):
    monkeypatch.setattr(diff, "_MATCHED_LINES_MAX", lines_max)
    rng, old, new = random.Random(0), {}, {}
    for name in map(str, range(150)):
        lines = rng.choices([b"a\n", b"b\n", b"\n", b"-- c\r\n", b"\\ d"], k=rng.randrange(60))
        old[name] = b"".join(lines)
        new[name] = b"".join(rng.choice([b"", b"e\n" + it]) if rng.random() < 0.1 else it for it in lines)
    events = [
        WorkspaceChanged(tuple(FileChange(*it) for it in files.items()), files is old) for files in (old, new)
    ]
    shell(make_files(tmp_path, old), "git apply", as_patch(store_events(events, 0)))
    assert files_in(tmp_path) == new


async def test_a_patch_is_refused_unless_it_is_whole(worker):
    await worker.text("bash", command=f"head -c {changes.FILE_BYTES_MAX + 1} /dev/zero > big.dat; touch a")
    with pytest.raises(RefusedError, match=r"lacks the content of big\.dat"):
        as_patch(await worker.agent.history())
    assert as_patch(await worker.agent.history(), exclude="*.dat").count(b"diff --git") == 1


@pytest.mark.parametrize("restore", [True, False])
async def test_a_fork_has_the_changes_and_commits_only_if_it_restores_files(tmp_path, template, restore):
    worker, fork = replicas(tmp_path, template)
    await worker.text("bash", command=f"rm gone; echo 3 | tee a b; git add -A; {GIT} commit -qm 2")
    events, log = await worker.agent.history(), worker.agent.checkpointer
    await fork_session(log, "s", len(events), "fork")
    assert as_patch(await log.read("fork")) == b""
    if restore:
        await fork.workspace.restore("default", "fork", events)
        found = await fork.workspace.scan("default", "fork", await log.read("fork"))
        await log.append("fork", list(as_events(found, baseline=True)))
    fork.agent.session_id = "fork"

    assert await fork.text("bash", command="git log --format=%s") == "2\n" * restore + "1\n[exit code 0]"
    assert as_patch(await log.read("fork")) == (as_patch(events) if restore else b"")


async def test_commits_follow_a_session_back_and_forth_and_a_restore_takes_them_back(tmp_path, template):
    a, b = replicas(tmp_path, template)
    await a.text("bash", command=f"git checkout -qb config; echo 2 > a; {GIT} commit -qam 2")
    then, state_then = await a.agent.history(), shell(a.path, STATE)
    await a.text("bash", command=f"echo 3 > a; {GIT} stash -q; echo 4 > b; git add b")
    assert await b.text("bash", command=STATE) == shell(a.path, STATE) + "[exit code 0]"
    logged = [it for event in await a.events("workspace_changed") for it in event.git]
    assert not [it for it in logged if b"hunter2" in it.content or "hooks" in it.path]
    assert not [it for it in logged if "objects" in it.path and (template / it.path).exists()]

    await b.text("bash", command=f"{GIT} commit -qm 3; git gc -q")
    assert await a.text("bash", command=STATE) == shell(b.path, STATE) + "[exit code 0]"
    await a.workspace.restore("default", "s", then)
    assert shell(a.path, STATE) == state_then


async def test_repositories_that_the_agent_made_follow_it_too(tmp_path):
    a, b = replicas(tmp_path, None)
    await a.text("bash", command=f"git init -q; git init -q in; cd in; {GIT} commit --allow-empty -qm 1")
    found = await b.text("bash", command="git rev-parse --git-dir; git -C in log --format=%s")
    assert found == ".git\n1\n[exit code 0]"


async def test_commits_that_the_log_could_not_keep_stop_the_run_elsewhere(tmp_path, template, monkeypatch):
    monkeypatch.setattr(changes, "SCAN_BYTES_MAX", 10_000)
    a, b = replicas(tmp_path, template)
    await a.text("bash", command=f"head -c 20000 /dev/urandom > r; git add r; {GIT} commit -qm 2; rm r")
    await b.call("bash", command="true")
    assert b.outcome.stop_reason == "error" and "lacks the content of .git/objects/" in b.outcome.error
    shutil.copytree(a.path / ".git", b.path / ".git", dirs_exist_ok=True, copy_function=shutil.move)
    assert await b.text("bash", command="git log --format=%s") == "2\n1\n[exit code 0]"


async def test_a_branch_stays_where_it_was_when_the_template_has_moved_on(tmp_path, template):
    shell(template, "git pack-refs --all")
    a, b = replicas(tmp_path, template)
    await a.text("bash", command="echo 2 > b")
    shell(template, f"echo 3 > a; {GIT} commit -qam 2; git init -q new")
    found = await b.text("bash", command="git log --format=%s; git status -s a; ls new/.git/HEAD")
    assert found == "1\nnew/.git/HEAD\n[exit code 0]"


@pytest.mark.parametrize("name", ["config", "hooks"])
async def test_commits_follow_in_a_submodule_of_any_name(tmp_path, template, name):
    top = shutil.copytree(template, tmp_path / "top")
    shell(top, f"git -c protocol.file.allow=always submodule add -q {template} {name}")
    a, b = replicas(tmp_path, top)
    await a.text("bash", command=f"cd {name}; {GIT} commit --allow-empty -qm 2")
    assert await b.text("bash", command=f"git -C {name} log --format=%s") == "2\n1\n[exit code 0]"
    logged = [it.path for event in await a.events("workspace_changed") for it in event.git]
    assert not [it for it in logged if it.endswith(("/config", ".sample"))]


async def test_a_session_moves_when_its_objects_are_behind_a_link(tmp_path, template):
    shell(template, "mv .git/objects .git/store; ln -s store .git/objects")
    a, b = replicas(tmp_path, template)
    await a.text("bash", command=f"{GIT} commit --allow-empty -qm 2")
    assert await b.text("bash", command="git log --format=%s") == "2\n1\n[exit code 0]"


def test_a_large_attachment_is_not_compared_line_by_line(tmp_path):
    old, new = ({"attachments/1-a.csv": line * changes.FILE_BYTES_MAX} for line in (b"1\n", b"2\n"))
    events = [
        WorkspaceChanged((FileChange(*it),), files is old) for files in (old, new) for it in files.items()
    ]
    patch = as_patch(store_events(events, 0))
    shell(make_files(tmp_path, old), "git apply", patch)
    assert files_in(tmp_path) == new and len(patch) < changes.FILE_BYTES_MAX
