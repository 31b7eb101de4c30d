"""Whatever a built-in tool cuts short can be continued, or says that it was cut."""

import re

from perdure.kernel import tool_call
from perdure.tools.folder import Folder
from tests.tools.helpers import make_files


async def test_following_the_notes_reads_all_of_a_long_line(worker):
    line = "".join(f"{n}é," for n in range(15_000))
    make_files(worker.path, {"a": f"first\n{line}\nlast"})
    read, place = "", {}
    while True:
        page, *note = re.split(r"\[[\d,]+ more characters", await worker.text("read_file", path="a", **place))
        read += page
        if not note:
            break
        place = {key: int(value) for key, value in re.findall(r"(offset|column)=(\d+)", note[0])[:2]}
    assert read == f"first\n{line}\nlast"


async def test_following_the_notes_reads_all_of_a_big_file(worker):
    text = "".join(f"line {n} {'x' * 40}\n" for n in range(3_000))
    make_files(worker.path, {"a": text})
    read, offset = "", "1"
    while offset:
        page = await worker.text("read_file", path="a", offset=int(offset))
        page, _, offset = page.removesuffix(".]").partition("[More follows: read on with offset=")
        read += page
    assert read == text


async def test_grep_shows_the_match_in_a_long_line(worker):
    make_files(worker.path, {"a": "é" * 5_000 + "needle" + "x" * 5_000})
    assert re.fullmatch("a:1:…é{100}needlex+…", await worker.text("grep", pattern="needle"))


async def test_grep_names_a_file_that_it_did_not_search_in_full(worker, monkeypatch):
    make_files(worker.path, {"bundle.js": "x" * 200_000 + "needle", "closed": "needle"})
    note = (
        "No matches.\n[1 of the files could not be opened, or were too long to search in full, such as {}.]"
    )
    assert await worker.text("grep", pattern="needle|characters", glob="*.js") == note.format("bundle.js")

    def refuse(*_):
        raise PermissionError  # As for any user but root.

    monkeypatch.setattr(Folder, "open", refuse)
    assert await worker.text("grep", pattern="needle", glob="closed") == note.format("closed")


async def test_glob_says_when_there_are_more(worker):
    make_files(worker.path, {f"{n:03}": "" for n in range(501)})
    assert (await worker.text("glob")).endswith("499\n[There are more. Narrow the search.]")


async def test_bash_says_how_much_it_cut(worker):
    output = await worker.text("bash", command="head -c 50000 /dev/zero | tr '\\0' x")
    assert output == f"{'x' * 15_000}\n[20,000 characters were cut]\n{'x' * 15_000}\n[exit code 0]"


async def test_bash_output_says_how_much_it_cut(worker):
    command = "head -c 300000 /dev/zero | tr '\\0' x; touch written; sleep 60"
    *_, output, _ = await worker.run(
        tool_call("bash", command=command, background=True),
        tool_call("bash", command="until [ -e written ]; do sleep 0.05; done"),
        tool_call("bash_output", id="task-call00001"),
        tool_call("bash_stop", id="task-call00001"),
    )
    assert re.match(r"\[2\d\d,\d+ characters were cut]\nx{30000}\n", output.content)
