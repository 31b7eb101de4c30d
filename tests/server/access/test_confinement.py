"""No request can name code to load, a path outside a workspace, or an address to call."""

import select
import socket

import pytest

from perdure.kernel import RefusedError
from tests.server.access.rpcs import METHODS, request_for, request_type
from tests.support.daemon import eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished


async def test_only_configured_models_agents_and_tools_can_be_named(shop, client, rpc, tmp_path):
    mark = tmp_path / "loaded"
    (shop.daemon.folder / "uninvited.py").write_text(f"open({str(mark)!r}, 'w').close()\ndef run(): pass")
    session = await client.create_session()
    with_model = [name for name in METHODS if "model" in request_type(name).DESCRIPTOR.fields_by_name]
    assert {"Reconfigure", "Complete", "CreateSession"} <= set(with_model)

    for name in with_model:
        values = {
            "session": session if name == "Reconfigure" else "",
            "recording": '{"steps": []}',
            "prompt": "Hi",
        }
        for model in ("openai:unlisted", f"local:{tmp_path}/a.gguf", "uninvited:run"):
            outcome = await rpc(name, request_for(name, model=model, **values))
            assert outcome.code == "NOT_FOUND" and "there is no model" in outcome.text, (name, outcome)
    for name in ("Run", "Send", "CreateSession", "StartTask", "StartRecorded"):
        request = request_for(
            name, agent="uninvited:run", text="Hi", tool="lookup", recording='{"steps": []}'
        )
        assert "there is no agent" in (await rpc(name, request)).text, name

    await client.start_task(session, "uninvited:run")

    async def failed():
        return [task for task in await client.tasks(session) if task.status != "running"]

    assert "uninvited:run" in (await eventually(failed))[0].content and not mark.exists()


async def test_a_url_in_an_input_is_never_fetched(shop, client, rpc):
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        url, session = f"http://127.0.0.1:{decoy.getsockname()[1]}/a.png", shop.script("Done.")
        as_type = request_for("Send", session=session, images=[{"media_type": url, "data": b"x"}])
        assert (await rpc("Send", as_type)).code == "INVALID_ARGUMENT"

        images = [{"media_type": "image/png", "data": url.encode()}]
        await rpc("Send", request_for("Send", session=session, text=session, images=images))
        await finished(client, session)

        (sent,) = shop.requests(session)
        assert b"data:image/png;base64," in sent.raw and url.encode() not in sent.raw
        assert select.select([decoy], [], [], 0)[0] == []


async def test_paths_and_ids_cannot_leave_the_workspace_and_a_refused_put_writes_nothing(
    shop, client, rpc, tmp_path
):
    (tmp_path / "outside.txt").write_text("not for agents")
    paths = [str(tmp_path / "outside.txt"), "../../../../perdure.toml", "link/outside.txt"]
    session = shop.script([Call("read_file", {"path": path}) for path in paths], "Done.")
    await client.create_session(session)
    await client.put_files(session, {"docs/a.txt": "a"})
    folder = shop.daemon.data_dir / "workspaces/default" / session
    (folder / "link").symlink_to(tmp_path)

    for path in (*paths, "", ".", "a\0b", "docs", "docs/a.txt/b", "0.txt/b", "new/" + "n" * 256):
        with pytest.raises(RefusedError) as refusal:
            await client.put_files(session, {"0.txt": "0", path: "changed", "z.txt": "z"})
        assert refusal.value.code == "invalid", path
    assert sorted(path.name for path in folder.iterdir()) == ["docs", "link"]
    assert (tmp_path / "outside.txt").read_text() == "not for agents"

    await client.start(session, session=session)
    await finished(client, session)
    results = shop.requests(session)[-1].tool_results
    assert ["outside the workspace" in result.content for result in results] == [True] * 3

    for id in ("..", "../other", "a/b", "/tmp", ".hidden"):
        for name, values in {
            "CreateSession": {"session": id},
            "Fork": {"session": session, "at_seq": 1, "into": id},
            "CreateToken": {"name": "n", "roles": ["view"], "tenant": id},
        }.items():
            assert (await rpc(name, request_for(name, **values))).code == "INVALID_ARGUMENT", (name, id)
