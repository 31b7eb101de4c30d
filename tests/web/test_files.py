"""Documents through AG-UI, and the console's downloads."""

import base64
import html
import re

import pytest

from perdure.evals.replay.capture import capture_session
from perdure.kernel import DocumentBlock
from tests.support.daemon import TOKEN
from tests.support.model_server import Call
from tests.web.agui.ui import Ui

PAGE = "<script>alert(1)</script>"


@pytest.fixture
async def session(shop, client):
    name = shop.script(Call("write_file", {"path": 'out/<b>"é.html', "content": PAGE}), "Done.")
    await client.send([f"{name} ", DocumentBlock("<i>in.html", PAGE.encode(), "text/html")], session=name)
    return name


async def test_a_file_and_a_document_are_only_ever_downloads(session, visit):
    http, stranger = await visit(), await visit(None)
    for path, saved_as in (("/files", "%3Cb%3E%22%C3%A9.html"), ("", "%3Ci%3Ein.html")):
        page = (await http.get(f"/sessions/{session}{path}")).text
        (link,) = map(html.unescape, re.findall(r'href="([^"]+)" download', page))
        got = await http.get(link)

        assert '<b>"é' not in page and "<i>in" not in page and got.text == PAGE
        assert got.headers["content-disposition"] == f"attachment; filename*=UTF-8''{saved_as}"
        assert got.headers["content-type"] == "application/octet-stream"
        assert got.headers["x-content-type-options"] == "nosniff"
        assert (await stranger.get(link)).status_code == 303
    assert (await http.get(f"/sessions/{session}/file?path=none")).status_code == 404
    assert (await http.get(f"/sessions/{session}/events/1/documents/0")).status_code == 404


async def test_a_document_part_is_a_document_and_a_recorded_eval_sends_it_masked(shop, client, visit):
    http, name = await visit(None), shop.script("Read.")
    http.headers["Authorization"] = f"Bearer {TOKEN}"
    secret = b'password = "hunter2-Zx81-Qw77"'
    source = {"type": "data", "value": base64.b64encode(secret).decode(), "mimeType": "text/plain"}
    part = {"type": "document", "source": source}
    parts = [{"type": "text", "text": f"{name} "}, part, part | {"metadata": {"filename": "a.env"}}]

    await Ui(http, name).say(parts).run()

    sent = next(event for event in await client.log(name) if event.type == "message").message
    assert [(it.name, it.data) for it in sent.documents] == [("document.txt", secret), ("a.env", secret)]
    recorded = await capture_session(client, name)
    compile(recorded, "recorded", "exec")
    assert recorded.count("DocumentBlock(") == 2 and source["value"] not in recorded


@pytest.mark.system
@pytest.mark.timeout(900)
async def test_a_browser_saves_a_file_that_is_a_page(session, console, open_tab, accessible):
    tab = await open_tab(f"{console}/sessions/{session}")
    await accessible(tab)
    await tab.get_by_role("link", name="Files", exact=True).click()
    await tab.get_by_role("link", name="Show all").click()

    async with tab.expect_download() as saving:
        await tab.get_by_role("link", name="out/").click()

    assert (await (await saving.value).path()).read_text() == PAGE
    async with tab.expect_download() as saving:
        await tab.get_by_role("link", name="Download patch").click()
    assert (await saving.value).suggested_filename == f"{session}.patch"
    assert f"+{PAGE}" in (await (await saving.value).path()).read_text()
