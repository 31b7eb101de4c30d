"""A task's output reaches a watcher to its last line, or the watcher is told how much is missing."""

from tests.support.daemon import agent_table

LAST = 150_000  # Its lines come to less than a task keeps as it runs, and far more than the log does.
TOOLS = f"""
import asyncio, os
from perdure.kernel import ToolContext

async def count(ctx: ToolContext, gate: str) -> str:
    ctx.write("0\\n")
    while not os.path.exists(gate):
        await asyncio.sleep(0.02)
    ctx.write("".join(f"{{n + 1}}\\n" for n in range({LAST})))
    return "Counted."
"""


async def test_no_line_is_lost_in_silence(start_daemon, model_server, tmp_path):
    model_server.always("Noted.")
    config = agent_table(model_server, tools=["counting:count"], allow=["count"])
    async with start_daemon(config, files={"counting.py": TOOLS}).client() as client:
        session = await client.create_session()
        for filter, wanted in [("", range(LAST + 1)), (f"^(0|60000|{LAST})$", [0, 60_000, LAST])]:
            gate = tmp_path / f"gate{len(wanted)}"
            task = (await client.start_task(session, "count", {"gate": str(gate)})).task_id
            lines = ""
            async for update in client.watch_task(session, task, filter=filter):
                assert not update.dropped
                if lines := lines + update.output:
                    gate.touch()
            assert list(map(int, lines.split())) == list(wanted)

        [late] = [it async for it in client.watch_task(session, task, filter=filter)]
        assert late.output == f"{LAST}\n" and late.dropped > 900_000
