"""Documents in the workspace, and images that `read_file` shows."""

import pytest

from perdure.kernel import DocumentBlock, ImageBlock, RefusedError
from tests.support.documents import pdf
from tests.tools.helpers import Worker, make_files

NOTES = DocumentBlock("notes.txt", b"Ship on Monday.")


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


async def test_each_document_gets_a_safe_name_of_its_own(worker):
    names = ["../../up.txt", "C:\\Users\\me\\a b;$(x).txt", "..", ".gitignore", "a\n\0\u202e.txt", "語" * 255]
    await worker.agent.send([DocumentBlock(name, b"text") for name in [*names, names[0]]])
    assert not files_in(worker.path)

    await worker.text("glob", pattern="*")

    safe = ["up.txt", "a_b_x_.txt", "..", ".gitignore", "a_.txt", "語" * 40, "up.txt"]
    assert files_in(worker.path) == [f"attachments/{n}-{name}" for n, name in enumerate(safe, 1)]


@pytest.mark.parametrize(("name", "data"), [("", b"x"), ("a/", b"x"), ("n" * 256, b"x"), ("a.txt", b"")])
async def test_a_document_with_no_name_or_no_content_is_refused(worker, name, data):
    with pytest.raises(RefusedError, match="document"):
        await worker.agent.send([DocumentBlock(name, data)])
    assert not await worker.agent.history()


async def test_a_large_document_and_the_agents_changes_follow_the_session_to_another_machine(tmp_path):
    here, large = Worker(tmp_path / "here"), pdf(padding=2_000_000)
    await here.agent.send([large, NOTES, NOTES])
    await here.text("edit_file", path="attachments/2-notes.txt", old="Monday", new="Friday")
    await here.text("delete_file", path="attachments/3-notes.txt")

    there = Worker(tmp_path / "there", checkpointer=here.agent.checkpointer)

    assert await there.text("read_file", path="attachments/2-notes.txt") == "Ship on Friday."
    assert files_in(there.path) == ["attachments/1-invoice.pdf", "attachments/2-notes.txt"]
    assert (there.path / "attachments/1-invoice.pdf").read_bytes() == large.data


async def test_a_fork_gets_the_documents_and_what_was_taken_back_is_never_written(worker):
    agent = worker.agent
    await agent.send([NOTES])
    kept = len(await agent.history())
    await agent.send([DocumentBlock("rewound.txt", b"x")])
    await agent.rewind(kept)
    await agent.send([DocumentBlock("hidden.txt", b"x")])
    await agent.hide([event for event in await worker.events("message") if event.message.documents][-1].seq)

    for _ in ("source", "fork"):
        await worker.text("glob", pattern="*")
        assert files_in(worker.path) == ["attachments/1-notes.txt"]
        agent.session_id = await agent.fork(len(await agent.history()))


async def test_a_shared_folder_gets_no_documents(tmp_path):
    worker = Worker(tmp_path / "root", folder=make_files(tmp_path / "shared", {}))
    await worker.agent.send([NOTES])
    await worker.text("write_file", path="a.txt", content="a")

    assert files_in(worker.path) == ["a.txt"]
    assert (await worker.events("message"))[0].message.documents[0].path == ""
    assert [event.shared for event in await worker.events("workspace_changed")] == [True]


async def test_read_file_shows_an_image_by_its_bytes(worker):
    png = b"\x89PNG\r\n\x1a\n\0\0"
    make_files(worker.path, {"chart": png, "a.gif": "GIF89a is a format.", "big.png": png + bytes(4_000_000)})

    assert (await worker.call("read_file", path="chart")).images == (ImageBlock("image/png", png),)
    assert await worker.text("read_file", path="a.gif") == "GIF89a is a format."
    assert "too large to show" in await worker.error("read_file", path="big.png")
