"""What each API is sent for a document, and what the model is told where it cannot have it."""

import pytest

from perdure.kernel import DocumentBlock
from tests.providers.helpers import CHAT, each_api, warnings_of
from tests.support.documents import pdf
from tests.support.kernel import CheckedAgent


@each_api
async def test_a_pdf_goes_as_a_file_a_text_as_text_and_anything_else_as_a_note(model, connect, model_server):
    model_server.always("Read.")
    documents = [
        pdf("no extension"),
        DocumentBlock("notes.csv", "name\nZoë\n".encode("utf-16"), "application/pdf"),
        DocumentBlock("book.xlsx", b"PK\3\4\0", "text/plain"),
        DocumentBlock("long.txt", b"x" * 400_001),
    ]

    assert (await CheckedAgent(connect(model)).send(documents)).text == "Read."

    (request,) = model_server.requests
    told = "".join(request.user_texts)
    assert request.pdfs == [documents[0].data] and "name\nZoë\n" in told
    assert '"book.xlsx" (application/octet-stream, 5 bytes)' in told and "cannot take such a file" in told
    assert "it is too long" in told and "workspace" not in told


@pytest.mark.parametrize(("model", "settings"), [("ollama:qwen3", {}), (CHAT, {"takes_pdfs": False})])
async def test_a_model_that_takes_no_pdf_is_told_so(model, settings, connect, model_server):
    model_server.always("I cannot read it.")
    agent = CheckedAgent(connect(model, context_window=100_000, **settings))

    await agent.send(["Sum it up.", pdf(pages=5)])

    (request,) = model_server.requests
    assert not request.pdfs and "this model cannot take such a file" in request.last_user_text
    assert not await agent.logged("diagnostic")


@each_api
async def test_a_pdf_that_is_refused_becomes_a_note_and_earlier_ones_stay(model, connect, model_server):
    model_server.always("Read.")
    agent, damaged = CheckedAgent(connect(model)), DocumentBlock("torn.pdf", b"%PDF-1.7\n")
    await agent.send(["First.", pdf()])

    for input in (["Second.", damaged], "Third."):
        assert (await agent.send(input)).text == "Read."

    assert [bool(request.rejected) for request in model_server.requests] == [False, True, False, False]
    last = model_server.requests[-1]
    assert last.pdfs == [pdf().data] and "provider refused it" in "".join(last.user_texts)
    assert "the latest PDFs" in (await warnings_of(agent, "history_repaired"))[0]
    model_server.problems.clear()


async def test_only_the_documents_that_do_not_fit_the_window_are_left_out(connect, model_server):
    model_server.always("Read.")
    agent = CheckedAgent(connect(CHAT, context_window=16_000))
    documents = [pdf("short.pdf"), pdf("long.pdf", pages=50), DocumentBlock("a.txt", b"word " * 50_000)]

    assert (await agent.send(["Compare these.", *documents])).text == "Read."

    (request,) = model_server.requests
    assert request.pdfs == [documents[0].data] and request.last_user_text.startswith("Compare these.")
    assert request.last_user_text.count("there is no room for it") == 2
