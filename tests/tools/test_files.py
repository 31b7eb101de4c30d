import codecs
import os

import pytest

from perdure.kernel import ToolError, create_agent, fake_provider, policy, tool_call
from perdure.tools import BUILTIN_TOOLS, search
from perdure.tools.folder import Folder
from tests.tools.helpers import Worker, files_in, make_files

FORMATS = [
    (b"", "utf-8", "\n"),
    (b"", "utf-8", "\r\n"),
    (b"", "utf-8", "\r"),
    (codecs.BOM_UTF8, "utf-8", "\r\n"),
    (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n"),
    (codecs.BOM_UTF16_BE, "utf-16-be", "\n"),
    (codecs.BOM_UTF32_LE, "utf-32-le", "\n"),
    (codecs.BOM_UTF32_BE, "utf-32-be", "\r\n"),
]


@pytest.mark.parametrize(("mark", "encoding", "newline"), FORMATS)
async def test_a_file_reads_clean_and_keeps_its_encoding_and_line_ends(worker, mark, encoding, newline):
    def saved(text):
        return mark + text.replace("\n", newline).encode(encoding)

    make_files(worker.path, {"a": saved("café\ntwo\nthree\n")})
    assert await worker.text("read_file", path="a") == "café\ntwo\nthree\n"
    assert await worker.text("grep", pattern="^caf.$") == "a:1:café"
    await worker.text("edit_file", path="a", old="café\ntwo", new="thé\n2")
    assert files_in(worker.path) == {"a": saved("thé\n2\nthree\n")}
    await worker.text("write_file", path="a", content="é\nb\n")
    assert files_in(worker.path) == {"a": saved("é\nb\n")}


async def test_an_edit_leaves_mixed_line_ends_and_permissions_alone(worker):
    make_files(worker.path, {"a": b"1\r\n2\r\n3\r\n4\n5\n"}).joinpath("a").chmod(0o750)
    await worker.text("edit_file", path="a", old="4\n5", new="x\ny")
    assert files_in(worker.path) == {"a": b"1\r\n2\r\n3\r\nx\ny\n"}
    assert (worker.path / "a").stat().st_mode & 0o777 == 0o750


async def test_an_edit_must_name_one_place_unless_it_replaces_all(worker):
    make_files(worker.path, {"a": "x x"})
    assert "2 times" in await worker.error("edit_file", path="a", old="x", new="y")
    assert "not in the file" in await worker.error("edit_file", path="a", old="z", new="y")
    assert "empty" in await worker.error("edit_file", path="a", old="", new="y")
    await worker.text("edit_file", path="a", old="x", new="y", replace_all=True)
    assert files_in(worker.path) == {"a": b"y y"}


async def test_parallel_edits_of_one_file_all_take_effect(worker):
    make_files(worker.path, {"a": "abcdefgh"})
    await worker.run([tool_call("edit_file", path="a", old=c, new=c.upper()) for c in "abcdefgh"])
    assert files_in(worker.path) == {"a": b"ABCDEFGH"}


async def test_reading_is_paged_and_bounded(worker):
    make_files(
        worker.path, {"a": "1\n2\n3\n4", "wide": "x" * 9000 + "\ny", "big": "line\n" * 50_000, "e": ""}
    )
    assert (
        await worker.text("read_file", path="a", offset=2, limit=2)
        == "2\n3\n[More follows: read on with offset=4.]"
    )
    assert await worker.text("read_file", path="a", offset=4) == "4"
    assert await worker.text("read_file", path="a", offset=9) == "[The file ends at line 4.]"
    assert await worker.text("read_file", path="e") == "[The file is empty.]"
    cut = "[7,000 more characters on this line: read on with offset=1, column=2001.]"
    assert await worker.text("read_file", path="wide") == "x" * 2000 + f"{cut}\ny"
    assert len(await worker.text("read_file", path="big", limit=50_000)) < 31_000


async def test_what_is_not_a_text_file_is_named_for_what_it_is(worker):
    make_files(worker.path, {"d/a.zip": b"PK\3\4\0\0"})
    os.mkfifo(worker.path / "pipe")
    assert await worker.text("read_file", path="d/a.zip") == "[d/a.zip is a binary file of 6 bytes.]"
    assert "binary" in await worker.error("edit_file", path="d/a.zip", old="PK", new="x")
    assert "a folder" in await worker.error("read_file", path="d")
    assert "a folder" in await worker.error("write_file", path="d", content="")
    assert "not a regular file" in await worker.error("read_file", path="pipe")
    assert await worker.error("read_file", path="no") == "no: No such file or directory."
    assert "NUL" in await worker.error("read_file", path="a\0")


async def test_no_file_tool_leaves_the_workspace(worker, tmp_path):
    outside = make_files(tmp_path / "outside", {"secret": "hunter2"})
    (worker.path / "dir").symlink_to(outside)
    (worker.path / "file").symlink_to(outside / "secret")
    for path in ("../../../outside/secret", str(outside / "secret"), "dir/secret", "file"):
        calls = [
            tool_call("read_file", path=path),
            tool_call("write_file", path=path, content="x"),
            tool_call("edit_file", path=path, old="hunter", new="x"),
            tool_call("grep", path=path, pattern="."),
            tool_call("glob", path=path),
            *([tool_call("delete_file", path=path)] if path != "file" else ()),
        ]
        results = await worker.run(calls)
        assert ["outside the workspace" in result.content for result in results] == [True] * len(calls)
    assert await worker.text("grep", pattern="hunter") == "No matches."
    await worker.text("delete_file", path="file")
    assert files_in(outside) == {"secret": b"hunter2"}
    assert "hunter2" not in repr(await worker.events("workspace_changed"))


def test_a_link_swapped_in_after_the_check_is_not_followed(tmp_path):
    outside = make_files(tmp_path / "outside", {"a": "secret"})
    folder = Folder(make_files(tmp_path / "work", {"d/a": "mine"}))
    checked = folder.resolve("d/a")
    (folder.root / "d").rename(folder.root / "old")
    (folder.root / "d").symlink_to(outside)
    for use in (
        lambda: folder.read(checked, 9),
        lambda: folder.write(checked, b""),
        lambda: folder.delete(checked),
    ):
        with pytest.raises((OSError, ToolError)):
            use()
    assert files_in(outside) == {"a": b"secret"}


async def test_a_link_that_stays_inside_is_written_through(worker):
    make_files(worker.path, {"real": "a"}).joinpath("link").symlink_to("real")
    await worker.text("write_file", path="link", content="b")
    assert (worker.path / "link").is_symlink()
    assert (worker.path / "real").read_text() == "b"


async def test_a_rule_sees_a_path_in_its_plain_spelling(tmp_path):
    rule = {"tool": "write_file", "decision": "allow", "when": {"path": {"glob": "src/*"}}}
    worker = Worker(tmp_path, policy=policy(rules=[rule], default="deny"))
    assert (await worker.call("write_file", path="src/../a", content="")).status == "denied"
    assert (await worker.call("write_file", path="./src//a", content="")).status == "completed"


async def test_glob_and_grep_pass_over_ignored_and_binary_files(worker):
    files = dict.fromkeys(["a.py", "src/b.py", "src/c.ts", "src/d/e.py", "build/f.py", ".git/g.py"], "Hit\n")
    make_files(worker.path, files | {".gitignore": "\ufeffbuild/\r\n!\r\n", "bin": b"Hit\0"})
    for pattern, found in {
        "*.py": "a.py src/b.py src/d/e.py",
        "src/*.{py,ts}": "src/b.py src/c.ts",
        "src/**/*.py": "src/b.py src/d/e.py",
        "[!ab].??": "src/c.ts src/d/e.py",
    }.items():
        assert (await worker.text("glob", pattern=pattern)).split() == found.split()
    assert await worker.text("glob", pattern="d/*", path="src") == "src/d/e.py"
    assert await worker.text("grep", pattern="hit", glob="*.ts", ignore_case=True) == "src/c.ts:1:Hit"
    assert await worker.text("grep", pattern="Hit", path="build") == "build/f.py:1:Hit"
    assert (await worker.text("grep", pattern="Hit")).count("\n") == 3


async def test_patterns_that_would_backtrack_for_ever_just_do_not_match(worker):
    make_files(worker.path, {"a" * 200: "a" * 5000 + "!", ".gitignore": "*a" * 30 + "b"})
    assert await worker.text("grep", pattern="^(a+)+$") == "No matches."
    assert await worker.text("glob", pattern="*a" * 30 + "b") == "No files match."
    assert "Invalid pattern" in await worker.error("grep", pattern="((a{999}){999}){999}")
    assert "Look-around" in await worker.error("grep", pattern="(?=a)")


async def test_grep_passes_over_links_that_lead_nowhere(worker):
    make_files(worker.path, {"z": "Hit\n"})
    for name, target in {"loop": "loop", "lost": "missing", "through": "z/x"}.items():
        (worker.path / name).symlink_to(target)
    assert await worker.text("grep", pattern="Hit") == "z:1:Hit"


async def test_a_search_says_when_it_stops_early(worker, monkeypatch):
    make_files(worker.path, {"a": "x\n" * 600})
    assert (await worker.text("grep", pattern="x")).endswith("a:500:x\n[There are more. Narrow the search.]")
    monkeypatch.setattr(search, "SEARCH_TIMEOUT_S", -1)
    assert "stopped after" in await worker.text("grep", pattern="x")


async def test_a_file_tool_without_a_workspace_says_what_to_add():
    agent = create_agent(fake_provider([tool_call("glob"), "ok"]), tools=[BUILTIN_TOOLS["glob"]])
    assert "add Workspace()" in repr((await agent.send("Go.")).messages)


async def test_the_task_list_lives_in_the_log(worker, tmp_path):
    tasks = [{"text": "Read", "status": "done"}, {"text": "Fix", "status": "pending"}]
    await worker.text("task_list", tasks=tasks)
    elsewhere = Worker(tmp_path / "other", checkpointer=worker.agent.checkpointer)
    assert await elsewhere.text("task_list") == "[x] Read\n[ ] Fix"


async def test_ask_user_returns_the_persons_answer(tmp_path):
    async def answer(request):
        return f"{request.prompt} {request.options[1]}"

    worker = Worker(tmp_path, input_handler=answer)
    assert await worker.text("ask_user", question="Which?", options=["red", "blue"]) == "Which? blue"
