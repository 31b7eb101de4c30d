"""A process that is killed in the middle of its tools, and another that resumes from the same log."""

import json
import signal
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, json, os, signal, sys
from perdure.kernel import ToolContext, create_agent, define_tool, fake_provider, tool_call
from perdure.storage import PostgresCheckpointer, SqliteCheckpointer

where, journal, life = sys.argv[1:]
looked_up = asyncio.Event()

def note(ctx):
    with open(journal, "a") as file:
        print(ctx.call.name, ctx.idempotency_key, file=file)

async def pay(ctx: ToolContext):
    note(ctx)
    await looked_up.wait()
    os.kill(os.getpid(), signal.SIGKILL)

@define_tool(retry_safe=True)
async def lookup(ctx: ToolContext):
    note(ctx)
    looked_up.set()
    return await asyncio.sleep(60 if life == "first" else 0, "found")

async def main():
    log = await PostgresCheckpointer.connect(where) if "://" in where else SqliteCheckpointer(where)
    model = fake_provider([[tool_call("pay"), tool_call("lookup")] if life == "first" else "done"])
    agent = create_agent(model, tools=[pay, lookup], checkpointer=log, session_id="order")
    result = await (agent.send("go") if life == "first" else agent.resume())
    told = [result.content for message in model.requests[0].messages for result in message.tool_results]
    print(json.dumps([result.text, *told]))
    await log.close()

asyncio.run(main())
"""


@pytest.mark.parametrize("back_end", ["sqlite", "postgres"])
def test_a_killed_run_resumes_without_repeating_its_tool(back_end, tmp_path, request):
    where = tmp_path / "log.db" if back_end == "sqlite" else request.getfixturevalue("database_url")
    command = [sys.executable, "-c", PROGRAM, where, tmp_path / "journal"]
    first, second = (subprocess.run([*command, life], capture_output=True) for life in ("first", "second"))

    assert (first.returncode, second.returncode) == (-signal.SIGKILL, 0), first.stderr + second.stderr
    answer, paid, found = json.loads(second.stdout)
    assert (answer, paid.split(":")[0], found) == ("done", "Outcome unknown", "found")
    lookup, same_lookup, pay = sorted((tmp_path / "journal").read_text().splitlines())
    assert lookup == same_lookup and pay.startswith("pay ")
