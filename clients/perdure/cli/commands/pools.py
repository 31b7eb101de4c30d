"""`perdure pools`."""

from cyclopts import App

from perdure.cli.common import Json, connect
from perdure.cli.display.output import ago, note, print_json, print_table, say
from perdure.cli.failures import CommandError

app = App(name="pools")


@app.default
async def list_pools(*, json: Json = False) -> None:
    """List the pools, with their workers, open calls and tools."""
    async with connect() as client:
        pools = await client.pools()
    if json:
        for pool in pools:
            print_json(pool)
        return
    rows = [
        (
            pool.name,
            len(pool.workers),
            pool.running,
            pool.waiting,
            ago(pool.oldest_call_at or 0),
            ", ".join(tool.name for tool in pool.tools),
        )
        for pool in pools
    ]
    print_table(
        ("pool", "workers", "running", "waiting", "oldest call", "tools"), rows, empty="There are no pools."
    )
    for pool in pools:
        for problem in pool.problems:
            note(f"{pool.name}: {problem}", "yellow")


@app.command
async def forget(tool: str, /) -> None:
    """Stop offering the model a tool that no worker has any more.

    Args:
        tool: POOL/NAME.
    """
    pool, _, name = tool.partition("/")
    if not (pool and name):
        raise CommandError("Give the tool as POOL/NAME, such as billing/refund.")
    async with connect() as client:
        await client.forget_tool(pool, name)
    say(f"{tool} is no longer listed.")
