"""What must hold when another call lands in the middle of one. The daemon is in this process, to stage it."""

import pytest

from perdure.embed import serve
from perdure.kernel import Agent, RefusedError, fake_provider, tool_call
from perdure.server.api.services import users
from perdure.server.sessions.eraser import Eraser
from perdure.server.sessions.runtime import Runtime
from perdure.storage import PostgresCheckpointer
from perdure.tools import BUILTIN_TOOLS


@pytest.fixture
async def daemon(tmp_path, database_url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = fake_provider([tool_call("ask_user", question="Which size?"), "Done."])
    agents = {"default": Agent(model, tools=[BUILTIN_TOOLS["ask_user"]])}
    async with serve(agents=agents, database=database_url, data_dir=tmp_path / "data") as daemon:
        yield daemon


@pytest.fixture
def just_before(monkeypatch):
    """Have `interloper` run to its end just before the next call of a method."""

    def stage(owner, name, interloper):
        method = getattr(owner, name)

        async def late(*arguments, **options):
            monkeypatch.setattr(owner, name, method)
            await interloper()
            return await method(*arguments, **options)

        monkeypatch.setattr(owner, name, late)

    return stage


@pytest.mark.parametrize("step", ["read", "append"])
async def test_a_fork_does_not_outlive_the_erasure_of_its_user(daemon, just_before, step):
    staff = daemon.client
    async with daemon.connect(user="ann") as backend:
        await backend.create_session("source", title="Ann's secret")
    just_before(PostgresCheckpointer, step, lambda: staff.erase_user("ann"))

    with pytest.raises(RefusedError, match="there is no session 'source'"):
        await staff.fork("source", 1, into="copy")

    assert await staff.sessions() == []


async def test_a_fork_that_is_nobodys_outlives_its_source(daemon, just_before):
    staff = daemon.client
    await staff.create_session("source")
    just_before(PostgresCheckpointer, "append", lambda: staff.delete("source"))

    await staff.fork("source", 1, into="copy")

    assert [it.id for it in await staff.sessions()] == ["copy"]


async def test_a_customer_who_answers_too_late_is_not_told_who_answered(daemon, just_before):
    staff = daemon.client
    async with daemon.connect((await staff.create_token("ann", "chat")).secret) as ann:
        [question] = (await ann.send("A shirt.", until="waiting")).requests
        just_before(Runtime, "submit", lambda: staff.answer(question.id, "Large."))

        with pytest.raises(RefusedError) as late:
            await ann.answer(question.id, "Small.")

    assert (late.value.code, str(late.value)) == ("answered", f"request {question.id} is closed")
    assert late.value.details == {}
    with pytest.raises(RefusedError, match="by admin"):
        await staff.answer(question.id, "Medium.")


async def test_an_erasure_that_new_sessions_keep_ahead_of_says_so_and_can_be_run_again(daemon, monkeypatch):
    staff, erase = daemon.client, Eraser.erase

    async def erase_as_another_is_made(self, key):
        await backend.create_session()
        return await erase(self, key)

    async with daemon.connect(user="ann") as backend:
        await backend.create_session()
        with monkeypatch.context() as patch:
            patch.setattr(users, "_ROUNDS_MAX", 3)
            patch.setattr(Eraser, "erase", erase_as_another_is_made)
            with pytest.raises(RefusedError, match=r"is unfinished.*run it again"):
                await staff.erase_user("ann")

    await staff.erase_user("ann")
    assert [bool(it.finished_at) for it in await staff.erasures()] == [True, False]
    assert await staff.sessions() == []
