"""Finding requests, answering several at once, and the record, on the command line."""

import csv
import io
import time

import pytest

from tests.support.daemon import WAIT_TIMEOUT_S
from tests.support.model_server import Call

FORMULA = '=HYPERLINK("x"), said\n"Zoë" \x1b[2J'


def asking(shop, elsewhere, *calls):
    """Start a session for each call, and return their requests' ids."""
    ids = []
    for call in calls:
        name = shop.script(call, "Settled.")
        with elsewhere.run(name, session=name) as events:
            ids.append(next(event.id for event in events if event.type.endswith("_request")))
    return ids


def settled(elsewhere, *ids):
    for id in ids:
        list(elsewhere.watch(id.rpartition(".")[0], until_idle=True))


def test_requests_are_found_denied_together_and_exported_as_text(shop, perdure, elsewhere):
    order = time.time_ns()
    ids = asking(shop, elsewhere, *(Call("refund", {"amount": n, "order": order}) for n in (11, 987, 33)))
    listed = perdure("approvals", "--search", f"{order} 987", "--tool", "refund", "--since", "1h", "--json")
    assert [it["id"] for it in listed.objects] == [ids[1]]
    assert "Nothing is waiting that matches" in perdure("approvals", "--search", order, "--until", "1h").err

    assert "Add --yes" in perdure("deny", *ids, status=1).err
    perdure("approve", ids[0], "--input", f'{{"amount": 1, "order": {order}}}')
    denied = perdure("deny", *ids, "--reason", FORMULA, "--yes", status=1)
    assert denied.out.startswith(f"Left out {ids[0]}: it is no longer waiting")
    assert denied.out.endswith(f"Denied {ids[1]}.\nDenied {ids[2]}.\n") and "1 of 3" in denied.err
    settled(elsewhere, *ids)

    record = ("approvals", "--decided", "--search", order, "--by", "admin", "--since", "2020-01-01")
    last, _, first = perdure(*record, "--json").objects
    assert (last["reason"], last["input_as_run"], last["votes"][0]["decision"]) == (FORMULA, None, "deny")
    assert (first["input"]["amount"], first["input_as_run"]["amount"], first["input"]["order"]) == (
        11,
        1,
        order,
    )
    [row] = csv.DictReader(io.StringIO(perdure(*record, "--csv", "--limit", 1).out))
    assert row["reason"] == "'" + FORMULA.replace("\x1b", "⟨U+001B⟩")
    assert (row["id"], row["outcome"]) == (ids[2], "denied") and row["votes"].startswith("admin denied at 20")
    table = perdure(*record, "--decision", "allow").out.splitlines()
    assert len(table) == 2 and "approved as edited  admin  completed" in table[1]
    full = perdure(*record, "--full").out
    assert "\x1b" not in full and "  As run:\n    amount: 1\n" in full and "The call completed" in full
    assert "There are more" in perdure(*record, "--limit", 2).err


def test_what_needs_a_look_is_left_out_of_an_approval_of_several(shop, perdure, elsewhere):
    refund = Call("refund", {"amount": 5})
    ids = plain, stopped, question = asking(
        shop, elsewhere, refund, refund, Call("ask_user", {"question": "Who?"})
    )
    elsewhere.steer(stopped.rpartition(".")[0], "STOP, wrong order")
    results = {
        it["id"]: it for it in perdure("approve", *ids, "nonsense", "--yes", "--json", status=1).objects
    }
    assert results[plain]["seq"] and "had not read" in results[stopped]["error"]
    assert "answer of its own" in results[question]["error"] and "no such" in results["nonsense"]["error"]
    perdure("deny", stopped, question, "--yes")
    settled(elsewhere, *ids)
    assert [shop.journal(id.rpartition(".")[0]) for id in ids] == [["refund 5 0"], [], []]


@pytest.mark.parametrize(
    ("arguments", "status", "problem"),
    [
        ("approvals --decided --since yesterday", 2, "2026-01-31"),
        ("approvals --by ann", 1, "Add --decided"),
        ("approvals --decided --watch", 1, "no other filter"),
        ("approvals --decided --csv --json", 1, "not both"),
        ("approve a.1 b.1 --always", 1, "one request at a time"),
    ],
)
def test_flags_that_cannot_be_met_are_refused(offline_perdure, arguments, status, problem):
    assert problem in offline_perdure(*arguments.split(), status=status).err


@pytest.mark.system
@pytest.mark.timeout(4 * WAIT_TIMEOUT_S)
def test_a_terminal_shows_each_request_and_asks_once(shop, terminal, elsewhere):
    ids = asking(shop, elsewhere, Call("refund", {"amount": 61}), Call("refund", {"amount": 62}))
    for answer, ending, status in (("", "Nothing was approved", 1), ("y", f"Approved {ids[1]}", 0)):
        command = terminal("approve", *ids)
        command.sees(ids[0], "amount: 61", ids[1], "amount: 62", "Approve these 2 requests? [y/N]")
        command.enter(answer)
        command.sees(ending)
        assert command.ends() == status
    settled(elsewhere, *ids)
