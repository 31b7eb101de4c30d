"""Files that are not plain UTF-8: a guess is called one, and no edit corrupts them."""

import codecs
from contextlib import suppress

import pytest
from hypothesis import example, given, settings, strategies as st

from perdure.kernel import ToolError
from perdure.tools.text_edits import edited
from perdure.tools.text_files import encoding_of
from tests.tools.helpers import files_in, make_files

CODE = "int area(int w, int h) { return w * h; }\n"
COMMENTS = {
    "cp932": "// 幅と高さから面積を計算する。表に出す\n",
    "cp1251": "// Вычисляет площадь прямоугольника\n",
    "cp1252": "// Größe der Fläche, “déjà” geprüft\n",
    "gb18030": "// 根据宽度和高度计算矩形的面积\n",
    "cp949": "// 너비와 높이로 사각형의 넓이를 계산합니다\n",
}


def saved(text, encoding):
    return text.replace("\n", "\r\n").encode(encoding)


@pytest.mark.parametrize("encoding", COMMENTS)
async def test_a_legacy_file_is_read_searched_and_edited_in_its_own_encoding(worker, encoding):
    text = COMMENTS[encoding] + CODE
    make_files(worker.path, {"a.c": saved(text, encoding)})
    read = await worker.text("read_file", path="a.c")
    assert read.startswith(text) and "which is a guess" in read
    assert await worker.text("read_file", path="a.c", encoding=encoding) == text
    found, note = (await worker.text("grep", pattern=text[3:6])).splitlines()
    assert found == f"a.c:1:{COMMENTS[encoding].strip()}" and "is a guess" in note

    await worker.text("edit_file", path="a.c", old="area(", new="size(")
    await worker.text("edit_file", path="a.c", old="return", new="/* § */ return", encoding=encoding)
    text = text.replace("area(", "size(").replace("return", "/* § */ return")
    assert files_in(worker.path) == {"a.c": saved(text, encoding)}
    await worker.text("write_file", path="a.c", content=CODE + COMMENTS[encoding])
    assert files_in(worker.path) == {"a.c": saved(CODE + COMMENTS[encoding], encoding)}


async def test_a_new_character_is_never_written_on_a_guess(worker):
    before = {"a.c": saved(COMMENTS["cp932"] + CODE, "cp932")}
    make_files(worker.path, before)
    assert 'encoding="cp932"' in await worker.error("edit_file", path="a.c", old="*", new="×")
    assert 'encoding="cp932"' in await worker.error("write_file", path="a.c", content="×")
    for encoding, words in {"utf-8": "would change", "klingon": "no encoding", "hex": "no encoding"}.items():
        assert words in await worker.error("edit_file", path="a.c", old="*", new="×", encoding=encoding)
    for new in ("é", "¢"):  # It lacks the first, and would read the second back as another character.
        assert "cannot hold" in await worker.error(
            "edit_file", path="a.c", old="*", new=new, encoding="cp932"
        )
    assert files_in(worker.path) == before

    await worker.text("edit_file", path="a.c", old="*", new="×", encoding="cp932")
    assert files_in(worker.path) == {"a.c": before["a.c"].replace(b"*", b"\x81\x7e")}
    await worker.text("write_file", path="a.c", content="é", encoding="utf-8")
    assert files_in(worker.path) == {"a.c": "é".encode()}


async def test_a_wrong_name_does_not_mix_encodings_in_a_unicode_file(worker):
    make_files(worker.path, {"a": "é *", "b": codecs.BOM_UTF8 * 2 + b"*"})
    for path in "ab":
        await worker.text("edit_file", path=path, old="*", new="×", encoding="cp1252")
    assert files_in(worker.path) == {"a": "é ×".encode(), "b": "\ufeff\ufeff×".encode()}


async def test_bytes_that_do_not_fit_are_pointed_out(worker):
    make_files(worker.path, {"a": "é\n".encode() * 30_000 + b"caf\xe9\n"})
    assert "not valid utf-8" in await worker.text("read_file", path="a", offset=30_001)
    assert await worker.text("read_file", path="a", offset=30_001, encoding="cp1252") == "café\n"


PIECES = [
    "\x1b[31m",
    "\x1b(B",
    "\x1b$B",
    "+AGkAbgB0-",
    "+/v8",
    "~{<:Ky~}",
    "GIF89a",
    "%PDF-",
    "\f",
    "é",
    "\n",
]
PIECES += [f'<meta charset="{name}">' for name in ("utf-16", "utf-7", "cp037", "shift_jis", "koi8-r")]
CHARACTERS = st.characters(codec="utf-8", exclude_characters="\0\ufeff")


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from(PIECES) | st.text(CHARACTERS)).map("".join))
def test_valid_utf8_is_never_misread(text):
    assert encoding_of(text.encode()).decode(text.encode()) == text


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("表ソ能面積髙\\ a\n", min_size=1), st.sampled_from(["\\", "a", "\n"]))
@example("表", "\\")  # Whose second byte is a backslash.
def test_an_edit_is_right_or_refused_even_where_the_guess_is_wrong(text, old):
    with suppress(ToolError):
        data, _ = edited(text.encode("cp932"), old, "/", True, None)
        assert data.decode("cp932", "replace") == text.replace(old, "/")
