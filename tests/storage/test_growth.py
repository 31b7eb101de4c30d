"""A long session costs storage in proportion to what was said, not to what the model was sent."""

import base64
import random

from perdure.kernel import create_agent, fake_provider, tool_call
from perdure.storage import PostgresCheckpointer

CALLS = 100
RESULT_BYTES = 5_000
HISTORY_BYTES = 800_000


async def test_the_log_grows_by_the_new_content_and_appends_read_nothing(storage_database, storage_sql):
    noise, statements, reads_so_far = random.Random(0), [], []
    run_statement = storage_database.run

    async def counted(work, **options):
        statements.append(work)
        return await run_statement(work, **options)

    def incompressible(size):
        return base64.b64encode(noise.randbytes(size * 3 // 4)).decode()

    def fetch_page(number: int) -> str:
        """Fetch a page."""
        reads_so_far.append(len(statements))
        return incompressible(RESULT_BYTES)

    async def stored_bytes():
        tables = "select oid from pg_class where relnamespace = 'perdure'::regnamespace and relkind = 'r'"
        return await storage_sql.fetchval(
            f"select sum(pg_total_relation_size(oid)) from ({tables} and relname <> 'snapshots') as kept"
        )

    storage_database.run = counted
    calls = (tool_call("fetch_page", number=number) for number in range(CALLS))
    model = fake_provider(["Read.", *calls, "Fetched."], context_window=2_000_000)
    log = PostgresCheckpointer(storage_database)
    agent = create_agent(model, tools=[fetch_page], checkpointer=log, session_id="long", max_turns=CALLS + 1)
    assert (await agent.send(incompressible(HISTORY_BYTES))).usage.input_tokens >= 200_000
    before = await stored_bytes()

    assert (await agent.send("Fetch every page.")).text == "Fetched."

    assert len(model.requests[-1].messages[0].text) == HISTORY_BYTES
    assert CALLS * RESULT_BYTES < await stored_bytes() - before < 2 * CALLS * RESULT_BYTES
    assert len(reads_so_far) == CALLS and reads_so_far[0] == reads_so_far[-1] > 0
    assert await storage_sql.fetchval("select count(*) from perdure.snapshots") <= 1
