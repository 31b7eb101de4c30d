"""`serve --reload`, and a lifespan across reloads."""

import asyncio

import pytest

from perdure.machine import SetupError
from perdure.server.config import load_config
from tests.support.daemon import agent_table, eventually
from tests.support.model_server import Call, by_turn

NOT_RELOADED = "the config was not reloaded, and the old agents stay"
SHOP = """
import asyncio, contextlib, pathlib

from perdure.kernel import ToolContext
from parts.edition import EDITION

def tell(text):
    with open("story", "a") as file:
        print(text, file=file)

@contextlib.asynccontextmanager
async def lifespan():
    tell(f"opened {EDITION}")
    assert EDITION != "unlucky", "the pool is full"
    yield EDITION
    tell(f"closed {EDITION}")

async def use(ctx: ToolContext[str]) -> None:
    tell(f"began {ctx.deps}")
    while pathlib.Path("hold").exists():
        await asyncio.sleep(0.01)
    tell(f"ended {ctx.deps}")
"""


@pytest.mark.system
async def test_edits_are_taken_up_mistakes_are_outlived_and_a_call_keeps_its_lifespan(
    start_daemon, model_server
):
    model_server.always(by_turn(Call("use", {}), "Done."))
    keys = {"tools": ["shop:use"], "lifespan": "shop:lifespan", "system_file": "prompt.md"}
    files = {"shop.py": SHOP, "parts/edition.py": "EDITION = 1", "prompt.md": "Be brief.", "hold": ""}
    daemon = start_daemon(
        agent_table(model_server, **keys) + agent_table(model_server, "twin", **keys),
        files=files,
        flags=["--reload"],
    )

    def story():
        return (daemon.folder / "story").read_text().splitlines()

    async def save(name, text, outcome="reloaded"):
        before = len(daemon.logged(outcome))
        (daemon.folder / name).write_text(text)
        return (await eventually(lambda: daemon.logged(outcome)[before:]))[0]

    async with daemon.client() as client:
        held = asyncio.create_task(client.send("Go."))
        await eventually(lambda: "began 1" in story())
        await save("parts/edition.py", "EDITION = 2")
        assert story() == ["opened 1", "began 1", "opened 2"]
        (daemon.folder / "hold").unlink()
        await held
        await eventually(lambda: story()[3:] == ["ended 1", "closed 1"])

        assert "SyntaxError" in (await save("parts/edition.py", "EDITION = (", NOT_RELOADED))["problem"]
        assert (
            "pool is full" in (await save("parts/edition.py", "EDITION = 'unlucky'", NOT_RELOADED))["problem"]
        )
        assert (await client.send("Go.")).text == "Done."
        assert story()[-1] == "ended 2"

        await save("parts/edition.py", "from parts.later import EDITION", NOT_RELOADED)
        await save("parts/later.py", "EDITION = 3")
        await save("prompt.md", "Be kind.")
        await client.send("Go.")

    assert b"Be brief." in model_server.requests[0].raw and b"Be kind." in model_server.requests[-1].raw
    assert daemon.stop() == 0
    assert story()[-2:] == ["ended 3", "closed 3"]
    assert len(daemon.logged("reloaded")) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "prompt.md").write_text("Sé breve.\r\nBe kind.\r\n", encoding, newline="")
    (tmp_path / "perdure.toml").write_text('[agents.a]\nsystem_file = "prompt.md"')
    assert load_config(tmp_path / "perdure.toml").agents["a"].system_file == "Sé breve.\nBe kind."


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ('system_file = "promt.md"', "there is no file .* Did you mean"),
        ('system_file = "empty.md"', "is empty"),
        ('system_file = "prompt.md"\nsystem = "Hi."', "not both"),
    ],
)
def test_a_mistake_with_a_prompt_file_is_named(tmp_path, keys, problem):
    (tmp_path / "prompt.md").write_text("Be kind.")
    (tmp_path / "empty.md").write_text("\n")
    (tmp_path / "perdure.toml").write_text(f"[agents.a]\n{keys}")
    with pytest.raises(SetupError, match=problem):
        load_config(tmp_path / "perdure.toml")
