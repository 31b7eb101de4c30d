"""No runtime at all: one asyncpg statement for each message, which moves the session's head and stores it."""

import json

import asyncpg

from tests.benchmarks.contenders.script import POOL_SIZE, Contender, call_id, script

SCHEMA = """
create table sessions (id text primary key, head int not null);
create table events (session text, seq int, body jsonb not null, primary key (session, seq))
"""
APPEND = """
with moved as (
    insert into sessions as s values ($1, $2)
    on conflict (id) do update set head = excluded.head where s.head = excluded.head - 1 returning id)
insert into events select id, $2, $3 from moved returning true
"""


async def no_reset(connection):
    """Saves the round trip that asyncpg would spend on each release."""


class PlainSql(Contender):
    async def open(self, url, variant):
        self.pool = await asyncpg.create_pool(url, min_size=4, max_size=POOL_SIZE, reset=no_reset)
        await self.pool.execute(SCHEMA)

    async def run(self, session, steps):
        log, prompt, step = [], f"{session} {steps}", 0

        async def append(**event):
            log.append(event)
            assert await self.pool.fetchval(APPEND, session, len(log), json.dumps(event))

        await append(kind="user", text=prompt)
        while step := script.model(prompt, step):
            await append(kind="call", call=call_id(step), tool="lookup", step=step)
            await append(kind="result", text=await script.tool(step))
        await append(kind="answer", text="done")

    async def results_stored(self, session):
        sql = "select count(*) from events where session = $1 and body->>'kind' = 'result'"
        return await self.pool.fetchval(sql, session)


contender = PlainSql()
