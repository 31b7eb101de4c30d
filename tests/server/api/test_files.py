"""Documents going in and files coming out, over the API."""

import pytest

from perdure.client import RefusedError
from perdure.kernel import DocumentBlock
from tests.support.daemon import agent_table
from tests.support.documents import pdf
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, of_type, pending


def write(path, content="made"):
    return Call("write_file", {"path": path, "content": content})


async def paths(client, session, **options):
    return {file.path: file.origin for file in (await client.files(session, **options)).items}


@pytest.mark.system
async def test_a_document_reaches_the_workspace_and_the_agents_files_come_back(shop, client):
    name, large = shop.script(write("out/é.md"), "Done."), pdf(padding=1_500_000)

    await client.send([f"{name} ", large], session=name)

    told = next(it.user_texts[0] for it in shop.model.requests if it.user_texts[0].startswith(f"{name} "))
    assert "in the workspace at attachments/1-invoice.pdf" in told and "cannot take such a file" in told
    assert await paths(client, name) == {"out/é.md": "agent"}
    await client.put_files(name, {"big": "x" * 1_000_001})
    listed = [(it.origin, it.size, it.recorded) for it in (await client.files(name, all=True)).items]
    assert listed == [("input", len(large.data), True), ("given", 0, False), ("agent", 4, True)]
    assert await client.read_file(name, "out/é.md") == b"made"
    assert await client.read_file(name, "attachments/1-invoice.pdf") == large.data
    for path, code in {"big": "state", "../perdure.toml": "not_found", "": "not_found"}.items():
        with pytest.raises(RefusedError) as refusal:
            await client.read_file(name, path)
        assert refusal.value.code == code
    preview = of_type([event async for event in client.watch(name, until_idle=True)], "message")[0]
    assert preview.full_bytes and [(it.name, it.data) for it in preview.message.documents] == [
        (large.name, b"")
    ]

    head = (await client.session(name)).head
    assert await paths(client, (await client.fork(name, head)).session) == {}
    restored = (await client.fork(name, head, restore_files=True)).session
    assert await paths(client, restored, all=True) == {
        "attachments/1-invoice.pdf": "input",
        "out/é.md": "agent",
    }


async def test_a_long_listing_comes_in_pages(client):
    session = await client.create_session()
    await client.put_files(session, {f"f{number:04}": "x" for number in range(1_001)})
    assert len(await paths(client, session, all=True)) == 1_001 and await paths(client, session) == {}


async def test_a_queued_document_is_counted_and_one_that_is_withdrawn_is_never_written(shop, client):
    name = shop.script(Call("refund", {"amount": 5}), write("a"), "Done.")
    await client.start(name, session=name)
    (request,) = await pending(client, name)
    wrong = await client.start([DocumentBlock("wrong.txt", b"secret")], session=name)
    await client.start([DocumentBlock("right.txt", b"fine")], session=name)
    assert [each.documents for each in await client.queued(name)] == [1, 1]

    await client.withdraw(name, wrong.seq)
    await client.approve(request.id)
    await finished(client, name)

    assert await paths(client, name, all=True) == {"a": "agent", "attachments/2-right.txt": "input"}


async def test_documents_are_bounded(shop, client):
    for documents, limit in ([pdf()] * 21, "documents"), ([pdf(padding=10_000_000)], "document_bytes"):
        with pytest.raises(RefusedError, match=rf"\({limit}\)"):
            await client.start(documents, session="never-made")
    assert "never-made" not in [session.id for session in await client.sessions()]


@pytest.mark.system
async def test_a_customer_reaches_only_the_agents_own_work_on_any_replica(own_shop, start_daemon):
    keys = {
        "tools": ["write_file", "edit_file", "delete_file"],
        "allow": ["write_file", "edit_file", "delete_file"],
    }
    config = agent_table(own_shop.model, "copied", workspace_template="template", **keys)
    config += agent_table(own_shop.model, "shared", workspace="shared", **keys)
    config += agent_table(own_shop.model, "typed", output_schema="count.json")
    files = {
        "template/prices.txt": "secret 1",
        "template/.gitignore": "ignored.txt",
        "template/ignored.txt": "secret",
        "shared/theirs.txt": "secret",
        "count.json": '{"type": "integer"}',
    }
    first, second = (start_daemon(config, files=files) for _ in range(2))
    edit = Call("edit_file", {"path": "prices.txt", "old": "1", "new": "2"})
    name = own_shop.script([edit, write("report.md"), Call("delete_file", {"path": ".gitignore"})], "Done.")
    async with first.client() as staff:
        ann, bo = [(await staff.create_token(who, ["chat"])).secret for who in ("ann", "bo")]
        async with first.client(ann) as customer:
            copied = (await customer.send([f"{name} ", pdf()], agent="copied")).session
            shared = (await customer.send(own_shop.script(write("a.txt"), "Done."), agent="shared")).session
            assert (await customer.send(own_shop.script("7"), agent="typed")).output == 7
        assert list(await paths(staff, copied)) == ["ignored.txt", "prices.txt", "report.md"]
        await staff.reconfigure(shared, agent="copied")

    async with second.client(ann) as customer, second.client(bo) as stranger:
        assert (await paths(customer, copied), await paths(customer, shared)) == ({"report.md": "agent"}, {})
        assert await customer.read_file(copied, "report.md") == b"made"
        assert of_type(await customer.log(copied), "message")[0].message.documents[0].data == pdf().data
        for attempt, words in [
            (customer.read_file(copied, "prices.txt"), "has no file"),
            (customer.read_file(copied, "ignored.txt"), "has no file"),
            (customer.read_file(shared, "a.txt"), "has no file"),
            (customer.read_file(shared, "theirs.txt"), "has no file"),
            (customer.files(copied, all=True), "only the files that the agent made"),
            (stranger.files(copied), "there is no session"),
            (stranger.read_file(copied, "report.md"), "there is no session"),
        ]:
            with pytest.raises(RefusedError, match=words):
                await attempt
