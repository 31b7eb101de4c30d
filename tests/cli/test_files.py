"""`perdure run` with files and a schema, `files` and `fetch`."""

from tests.support.documents import pdf
from tests.support.model_server import Call


def test_files_go_in_and_a_typed_answer_and_the_agents_file_come_out(
    shop, perdure, elsewhere, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.pdf").write_bytes(pdf().data)
    (tmp_path / "photo").write_bytes(b"\x89PNG\r\n\x1a\n\0")
    (tmp_path / "schema.json").write_text('{"type": "object"}', encoding="utf-8-sig")
    name = shop.script(
        ["I will write it.", Call("write_file", {"path": "out/b.md", "content": "Hello"})], 'So: {"total": 5}'
    )

    options = ["--file", "a.pdf", "--file", "photo", "--output-schema", "schema.json", "--session", name]
    assert perdure("run", f"{name} ", *options).out == '{"total":5}\n'

    sent = next(event for event in elsewhere.log(name) if event.type == "message").message
    assert [block.type for block in sent.content] == ["text", "image", "document"]
    assert "[image] [a.pdf]" in perdure("watch", name).out
    assert [file["path"] for file in perdure("files", name, "--json").objects] == ["out/b.md"]
    assert "attachments/1-a.pdf" in perdure("files", name, "--all").out
    perdure("fetch", name, "out/b.md")
    assert (tmp_path / "b.md").read_text() == perdure("fetch", name, "out/b.md", "--out", "-").out == "Hello"
    assert "b.md exists" in perdure("fetch", name, "out/b.md", status=1).err


def test_a_file_that_cannot_be_used_is_named(perdure, tmp_path):
    (tmp_path / "broken.json").write_text('{\n"type": }')
    assert "Cannot read" in perdure("run", "Hi", "--file", tmp_path / "none", status=1).err
    assert "line 2" in perdure("run", "Hi", "--output-schema", tmp_path / "broken.json", status=1).err
