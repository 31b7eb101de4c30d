"""What a customer's rewind may not take back, wherever in the log they aim it."""

import pytest

from perdure.kernel import Message, RefusedError
from perdure.kernel.internal import handle, rewind_command, state_at
from perdure.server.api.own_rewind import checked_as_own
from perdure.storage import Database, PostgresCheckpointer
from tests.support.shop_fixtures import logged


async def refused(people, name, *places):
    for to_seq in places:
        with pytest.raises(RefusedError, match="own messages and plain replies"):
            await people.ann.rewind(name, to_seq, own_only=True)


async def test_the_reply_to_someone_else_stays(storefront, people):
    name = storefront.script("Your refund is declined.")
    await people.backend.create_session(name)
    await people.staff.send(name, session=name)
    await refused(people, name, *range(1, (await people.staff.session(name)).head))
    assert (await people.staff.result(name)).text == "Your refund is declined."


async def test_an_imported_reply_stays(people):
    await people.backend.create_session("old", history=[Message.user("Hi."), Message.assistant("Declined.")])
    await refused(people, "old", 1, 2)


async def test_a_compaction_that_staff_asked_for_stays(storefront, people):
    name = storefront.script(*["Words. " * 500] * 6)
    await people.backend.create_session(name)
    for text in (name, "More.", "Still more."):
        await people.ann.send(text, session=name)
    await people.staff.compact(name)
    await refused(people, name, (await logged(people.staff, name, "compaction")).seq - 1)


async def test_what_was_taken_back_is_not_brought_back(storefront, people):
    name = storefront.script("Hello.")
    await people.backend.create_session(name)
    await people.ann.send(name, session=name)
    head = (await people.ann.session(name)).head
    await people.ann.rewind(name, 2, own_only=True)
    await refused(people, name, head)
    await people.ann.rewind(name, 1, own_only=True)


async def test_a_used_id_lets_nothing_past_the_check_once_it_is_forgotten(storefront, people):
    name = storefront.script("Hello.", "Noted.")
    await people.backend.create_session(name)
    await people.staff.send(name, session=name, command_id="used")
    async with await Database.connect(storefront.database_url) as database:
        log = PostgresCheckpointer(database, people.tenant)
        command = await checked_as_own(log, name, await rewind_command(log, name, 1, command_id="used"))
        await people.staff.send("More.", session=name)
        state = await state_at(log, name)
    assert handle(state, command) == []
    del state.commands["used"]
    with pytest.raises(RefusedError, match="read what is new"):
        handle(state, command)
