"""The workspace that a session leaves on one replica when another erases it."""

from perdure.embed import serve
from perdure.kernel import Agent, fake_provider, policy, tool_call
from perdure.server.sessions import eraser
from perdure.storage import DatabaseUnavailableError
from perdure.tools import BUILTIN_TOOLS
from tests.support.daemon import eventually


async def test_it_goes_even_if_the_database_fails_at_the_first_try(tmp_path, database_url, monkeypatch):
    async def fail_once(*arguments):
        monkeypatch.setattr(eraser, "positions", positions)
        raise DatabaseUnavailableError("the database is away")

    def replica(name):
        return serve(agents={"default": agent}, database=database_url, data_dir=tmp_path / name)

    model = fake_provider([tool_call("write_file", path="secret.txt", content="x"), "Done."])
    agent = Agent(model, tools=[BUILTIN_TOOLS["write_file"]], policy=policy(allow=["write_file"]))
    positions = eraser.positions
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(eraser, "_SWEEP_INTERVAL_MAX_S", 0.05)
    monkeypatch.setattr(eraser, "positions", fail_once)
    async with replica("here") as here:
        await here.client.send("Write.", session="s")
        [file] = (tmp_path / "here").rglob("secret.txt")
        async with replica("there") as there:
            await there.client.delete("s")
            await eventually(lambda: not file.exists())

    assert eraser.positions is positions
