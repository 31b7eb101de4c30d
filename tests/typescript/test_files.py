import pytest

from tests.support.model_server import Call

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


async def test_a_document_goes_in_and_a_typed_answer_and_a_file_come_out(app, shop):
    answer = '{"total": 5, "order": 9007199254740993}'
    name = shop.script(Call("write_file", {"path": "b.md", "content": "Hello"}), answer)
    assert await app.run("files", shop.daemon, name) == "5 attachments/1-a.txt,b.md Hello\n"
