"""`make freeze`: store what this version writes. Run it as the last step of a release."""

import asyncio
import contextlib
import gzip
import json
import re
import shutil
from importlib.metadata import version

import tests.conftest  # noqa: F401 - It keeps the developer's own daemon, database and keys out of reach.
from perdure.kernel import Approval, Message, define_tool
from perdure.kernel.testing.sample_events import SAMPLE_EVENTS
from perdure.storage import PostgresCheckpointer, SqliteCheckpointer
from tests.support.postgres import Postgres, open_folder
from tests.support.shop_fixtures import finished, logged, of_type, pending
from tests.support.shop_waits_fixtures import waiting
from tests.upgrades.interface import interface
from tests.upgrades.office import new_agent
from tests.upgrades.release import SAMPLES, Release, meaning_of, office_daemon, pg_dump


async def log_every_type_of_event(client):
    session = await client.create_session("tour")
    await client.put_files(session, {"orders.csv": "order,amount\r\n7,30\r\n"})
    for prompt in ("chat", "note", "mumble", "fail"):
        await client.send(prompt, session=session)

    async def settle(prompt, *answers):
        await client.start(prompt, session=session)
        [request] = await pending(client, session)
        for answer in answers:
            await answer(request.id)
        return await finished(client, session)

    await settle("book", lambda id: client.answer(id, "18:00"))
    await settle("delegate", client.approve)
    await settle("refund", lambda _: client.steer(session, "Be careful."), client.deny)
    log = await settle("refund", lambda _: client.cancel(session, "Not now."))
    await client.start_task(session, "note")
    await logged(client, session, "background_completed")
    await finished(client, session)

    await client.reconfigure(session, max_tokens=10_000_000)
    await client.hide(session, of_type(log, "message")[0].seq)
    await client.fork(session, len(log), into="fork")
    await client.rewind("fork", of_type(log, "done")[1].seq)
    await client.compact(session, "Keep the order numbers.")
    await logged(client, session, "compaction")
    await client.send("survey", session=session)
    await client.feedback(session, 1, comment="Thorough.")


async def run_a_client_tool(client):
    await client.send("locate", session="frontend", tools=[define_tool(lambda: "Oslo", name="locate")])


async def import_a_history(client):
    await client.create_session("imported", history=[Message.user("chat"), Message.assistant("Hello.")])


async def raise_a_budget(client, daemon):
    async with daemon.client(user="ann") as customer:
        await customer.start("note", session="budget")
    [request] = await pending(client, "budget")
    await client.approve(request.id, input={"max_tokens": 1_000_000})
    await finished(client, "budget")


async def leave_work_open(client):
    for prompt in ("refund", "book", "delegate"):
        await client.start(prompt, session=prompt)
        await pending(client, prompt)
    await client.start("wire", session="wire")
    await logged(client, "wire", "tool_call_start")


async def leave_waits_open(client, daemon):
    """Returns the token of a manager who has yet to vote."""
    await client.start("order", session="order")
    await logged(client, "order", "wait_started")
    await client.move_clock("order")
    await waiting(client, "order", "signal")
    await client.signal("woken", "news", {"cents": 5}, agent="default", wake=True)
    await finished(client, "woken")
    await client.create_schedule("leap-day", "note", cron="0 7 29 2 *", timezone="Europe/Oslo")
    await client.pause_schedule("leap-day")

    await client.start("payout", session="payout")
    await logged(client, "payout", "escalated")
    ann = await client.create_token("ann", ["view", "approve"], groups=["finance"])
    async with daemon.client(ann.secret) as voter:
        await voter.approve((await pending(voter, "payout"))[0].id)
    return await client.create_token("bo", ["view", "approve"], groups=["managers"])


async def write_postgres(release, postgres, folder):
    daemon = office_daemon(folder, postgres.url()).start()
    try:
        async with daemon.client() as client:
            token = await client.create_token("approver", ["view", "approve"])
            await log_every_type_of_event(client)
            await run_a_client_tool(client)
            await import_a_history(client)
            await raise_a_budget(client, daemon)
            manager = await leave_waits_open(client, daemon)
            await leave_work_open(client)
    finally:
        daemon.kill()
    postgres.query("update perdure.replicas set folder_id = 'gone'")  # It holds this machine's name.
    release.dump.write_bytes(gzip.compress(pg_dump(postgres, postgres.url()).encode(), mtime=0))
    async with await PostgresCheckpointer.connect(postgres.url()) as log:
        return {"token": token.secret, "manager": manager.secret, "postgres": await meanings(log)}


async def write_sqlite(release):
    async def die(request):  # As a crash would, this leaves the log with the request open.
        await log.append("refund", await agent.history())
        return Approval(False)

    async with SqliteCheckpointer(release.sqlite) as log:
        await log.append(SAMPLES, SAMPLE_EVENTS)
        agent = new_agent(approval_handler=die)
        await agent.send("chat")
        await agent.send("refund")
        return {"sqlite": await meanings(log)}


async def meanings(log):
    return {session: meaning_of(session, await log.read(session)) for session in await log.list()}


def main():
    release = Release(version("perdure"))
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(release.folder)
    release.folder.mkdir(parents=True)
    with open_folder() as folder, Postgres(folder) as postgres:
        expected = asyncio.run(write_postgres(release, postgres, folder / "daemon"))
    expected |= asyncio.run(write_sqlite(release))
    # An event or a message to a line.
    release.meaning.write_text(re.sub(r'(\{"(seq|role)": )', r"\n\1", json.dumps(expected)) + "\n")
    release.interface.write_text(json.dumps(interface(), indent=0) + "\n")
    print(f"Stored {release.folder}")


if __name__ == "__main__":
    main()
