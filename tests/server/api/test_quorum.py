"""Groups, quorums, escalation and expiry on a real daemon, with a team that tries to get round them."""

import asyncio
import csv
import io
import json

import pytest

from perdure.client import RefusedError, UnauthenticatedError, answer_each, choices_for, export_decisions
from perdure.kernel import still_needed
from tests.support.model_server import Call
from tests.support.shop_fixtures import finished, logged, of_type, pending

pytestmark = pytest.mark.system


async def refused(answering, problem):
    with pytest.raises(RefusedError, match=problem) as refusal:
        await answering
    assert refusal.value.code == "forbidden"


async def test_a_refund_waits_for_two_people_from_finance(team):
    shop, client = team.shop, team.admin
    ann, bo, flo = (
        await team.person("ann", "finance"),
        await team.person("bo", "finance"),
        await team.person("flo", "sales"),
    )
    name, request = await team.request()
    for outsider in (flo, client):
        await refused(outsider.approve(request.id), "only someone in finance")
        await refused(outsider.approve(request.id, input={"amount": 5}), "only someone in finance")
        await refused(outsider.deny(request.id), "only someone in finance")
    await refused(ann.approve(request.id, always="tool"), "cannot be always allowed")

    seq = await ann.approve(request.id, command_id="once")
    assert await ann.approve(request.id, command_id="once") == seq
    await refused(ann.approve(request.id), "ann has approved this request already")
    await client.revoke_token("ann")
    for same in ("ann", "Ann"):
        await refused(
            (await team.person(same, "finance")).approve(request.id), "has approved this request already"
        )

    [request] = await pending(client, name)
    assert still_needed(request.requirements) == "1 more from finance" and not shop.journal(name)
    choices = [choices_for(request, await each.whoami()) for each in (bo, flo)]
    assert [(it.approve, it.deny, it.always) for it in choices] == [(True, True, False), (False,) * 3]
    await bo.approve(request.id)
    await finished(client, name)
    assert shop.journal(name) == ["refund 900 0"]


async def test_people_who_all_answer_at_once_are_each_counted_once(team):
    shop, client = team.shop, team.admin
    ann, bo = await team.person("ann", "finance"), await team.person("bo", "finance")
    name, request = await team.request()
    answers = [each.approve(request.id) for each in (ann, ann, ann, bo, bo, bo)]
    outcomes = await asyncio.gather(*answers, return_exceptions=True)
    log = await finished(client, name)
    assert sum(isinstance(it, int) for it in outcomes) == 2 and shop.journal(name) == ["refund 900 0"]
    assert {it.by for it in of_type(log, "vote") + of_type(log, "approval_resolved")} == {"ann", "bo"}


async def test_a_vote_for_the_call_as_it_was_does_not_count_for_an_edit(team):
    shop, client = team.shop, team.admin
    ann, bo = await team.person("ann", "finance"), await team.person("bo", "finance")
    name, first = await team.request()
    await ann.approve(first.id)
    await bo.approve(first.id, input={"amount": 999})
    with pytest.raises(RefusedError, match="already edited by bo"):
        await ann.approve(first.id)
    [second] = await pending(client, name)
    assert second.input["amount"] == 999 and not shop.journal(name)
    await ann.approve(second.id)
    await finished(client, name)
    assert shop.journal(name) == ["refund 999 0"]


async def test_a_subagent_and_a_task_need_the_quorum_too(team):
    shop, client = team.shop, team.admin
    ann = await team.person("ann", "finance")
    child = shop.script(Call("refund", {"amount": 900}), "Done.")
    name, request = await team.request(Call("subagent", {"agent": "lax", "prompt": child}))
    assert request.agent == "lax" and still_needed(request.requirements) == "2 from finance"

    await client.start_task(name, "refund", {"amount": 901})
    for request in await pending(client, name, 2):
        await ann.approve(request.id)
    assert [still_needed(it.requirements) for it in await pending(client, name, 2)] == [
        "1 more from finance"
    ] * 2


async def test_switching_to_an_agent_without_the_rule_does_not_free_the_request(team):
    shop, client = team.shop, team.admin
    flo = await team.person("flo")
    name, request = await team.request()
    await flo.reconfigure(name, agent="lax")
    await refused(flo.approve(request.id), "only someone in finance")
    ann = await team.person("ann", "finance")
    await ann.approve(request.id, input={"amount": 901})
    [request] = await pending(client, name)
    assert still_needed(request.requirements) == "1 more from finance" and not shop.journal(name)


async def test_whoever_started_the_work_is_not_one_of_the_quorum(team):
    ann = await team.person("ann", "finance")
    _, request = await team.request(agent="guarded", by=ann)
    choices = choices_for(request, await ann.whoami())
    assert (choices.approve, choices.edit, choices.deny) == (False, False, True)
    for same in (ann, await team.person("ANN", "finance")):
        await refused(same.approve(request.id), "someone else must approve")
    await ann.deny(request.id)


async def test_votes_and_the_escalation_outlast_a_crash(team):
    shop, client = team.shop, team.admin
    ann, ed = await team.person("ann", "finance"), await team.person("ed", "managers")
    name, request = await team.request(agent="impatient")
    await ann.approve(request.id)
    shop.daemon.restart()
    assert (await logged(client, name, "escalated")).to == ("managers",) and not shop.journal(name)
    await ed.approve(request.id)
    assert len(of_type(await finished(client, name), "escalated")) == 1
    assert shop.journal(name) == ["refund 900 0"]


async def test_a_token_that_expires_ends_its_streams_its_sign_ins_and_the_tokens_it_made(team):
    shop = team.shop
    temp = await team.person("temp", roles=["admin"], expires_in_s=3)
    token, sign_in, heir = await temp.whoami(), await temp.sign_in(), await temp.create_token("heir", "view")
    assert sign_in.expires_at <= token.expires_at + 1 and heir.token.expires_at == token.expires_at

    async def watch(secret):
        async with shop.daemon.client(secret) as watcher:
            with pytest.raises(UnauthenticatedError, match=r"expired|does not accept"):
                async for _ in watcher.watch_approvals():
                    pass

    await asyncio.gather(watch(sign_in.secret), watch(heir.secret))
    with pytest.raises(UnauthenticatedError, match="has expired"):
        await temp.whoami()
    assert (await (await team.person("temp")).whoami()).expires_at is None  # The name is free again.


@pytest.mark.parametrize(
    "options",
    [{"groups": ["finance, legal"]}, {"groups": [""]}, {"expires_in_s": 0}, {"expires_in_s": float("nan")}],
)
async def test_a_token_with_a_faulty_group_or_life_is_not_made(team, options):
    with pytest.raises(RefusedError) as refusal:
        await team.admin.create_token("faulty", "approve", **options)
    assert refusal.value.code == "invalid"


async def test_the_command_line_says_who_is_still_needed(team):
    shop, client = team.shop, team.admin

    def as_person(name):
        made = shop.daemon.cli(
            "token", "create", name, "--role", "approve", "--group", "finance", "--expires-in", "2d"
        )
        return {"env": shop.daemon.env | {"PERDURE_TOKEN": made.stdout.strip()}}

    kim, lee = as_person("kim"), as_person("lee")
    name, request = await team.request()
    assert "still needs 1 more from finance" in shop.daemon.cli("approve", request.id, **kim).stdout
    card = shop.daemon.cli("approvals", "--session", name, "--full").stdout
    assert "Approved by kim" in card and "1 more from finance" in card
    reply = json.loads(shop.daemon.cli("approve", request.id, "--json", **lee).stdout)
    assert reply.keys() == {"id", "seq"}
    await finished(client, name)
    assert "kim and lee" in shop.daemon.cli("log", name).stdout
    assert "finance" in shop.daemon.cli("whoami", **kim).stdout


async def test_a_batch_says_which_approvals_are_only_votes(team):
    shop = team.shop
    await team.person("kim", "finance")
    kim = {"env": shop.daemon.env | {"PERDURE_TOKEN": team.secrets["kim"]}}

    async def large_and_small():
        return [(await team.request(Call("refund", {"amount": n})))[1].id for n in (900, 5)]

    large, small = await large_and_small()
    assert shop.daemon.cli("approve", large, small, "--yes", **kim).stdout.splitlines() == [
        f"Your approval of {large} is counted. It still needs 1 more from finance.",
        f"Approved {small}.",
    ]
    printed = shop.daemon.cli("approve", *await large_and_small(), "--yes", "--json", **kim).stdout
    assert [json.loads(line).get("needs") for line in printed.splitlines()] == ["1 more from finance", None]


async def test_a_program_answers_several_and_exports_who_had_to_approve(team):
    ann, bo = await team.person("ann", "finance"), await team.person("bo", "finance")
    name, request = await team.request()

    async def answered(person, allow=True):
        return [(it.needs, it.obstacle) async for it in answer_each(person, [request.id], allow=allow)]

    async def exported(form, **options):
        return "".join([text async for text in export_decisions(ann, form, session=name, **options)])

    with pytest.raises(RefusedError, match="True or False"):
        await answered(ann, "false")
    assert "only someone in finance" in (await answered(team.admin))[0][1]
    assert [await answered(ann), await answered(bo)] == [[("1 more from finance", "")], [("", "")]]
    await finished(team.admin, name)

    [row] = csv.DictReader(io.StringIO(await exported("csv")))
    assert (row["requirements"], row["outcome"]) == ("2 from finance", "completed")
    [required] = json.loads(await exported("jsonl"))["requirements"]
    assert (required["approvers"], required["quorum"]) == (["finance"], 2)
    full = team.shop.daemon.cli("approvals", "--decided", "--session", name, "--full").stdout
    assert "default asked for 2 from finance" in full and "ann (finance) approved" in full
    for faulty in (exported("json"), exported("csv", limit=0)):
        with pytest.raises(RefusedError, match="not "):
            await faulty
