"""The webhook: signed, redacted, and delivered at least once."""

import base64
import http.server
import threading

import pytest
from standardwebhooks import Webhook

from perdure.embed import serve
from perdure.kernel import Agent, fake_provider
from perdure.kernel.events import UnknownEvent
from perdure.storage import PostgresCheckpointer
from tests.support.daemon import eventually
from tests.support.model_server import Call
from tests.support.shop_fixtures import logged, pending

SECRET = "whsec_" + base64.b64encode(b"a secret of twenty-four b").decode()


@pytest.fixture
def receiver():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            status = server.status
            server.received.append(
                (status, self.headers["webhook-id"], Webhook(SECRET).verify(body, dict(self.headers)))
            )
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status, server.received = 500, []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


async def test_requests_and_finished_runs_are_announced_through_failures_and_a_crash(
    own_shop, start_daemon, receiver, postgres, database_url
):
    webhook = f'\n[webhook]\nurl = "http://127.0.0.1:{receiver.server_port}/hook"\nsecret = "{SECRET}"\n'
    daemon = start_daemon(own_shop.config() + webhook, **own_shop.daemon_options())
    name = own_shop.script(
        Call("refund", {"amount": 1, "token": "hunter2hunter2"}), "Sent with sk-" + "a1" * 20
    )

    def delivered(count):
        found = [(id, body) for status, id, body in receiver.received if status == 204]
        return found if len(found) >= count else None

    async with daemon.client() as client:
        await client.start(name, session=name)
        await eventually(lambda: len(receiver.received) >= 2)
        daemon.kill()
        # A delivery that was under way is held for 20 s. Let that time be over.
        postgres.query("update perdure.outbox set due_at = least(due_at, now())", url=database_url)
        receiver.status = 204
        daemon.start()
        [(id, asked)] = await eventually(lambda: delivered(1))
        await client.approve(asked["data"]["event"]["id"])
        later = {body["type"]: (id, body) for id, body in await eventually(lambda: delivered(3))}
        other_id, ended = later["run.finished"]

    assert receiver.received[0][1] == id != other_id
    assert (asked["type"], asked["data"]["session"], ended["type"]) == (
        "approval.requested",
        name,
        "run.finished",
    )
    assert "hunter2" not in str(asked)
    assert ended["data"]["event"]["text"] == "Sent with [redacted]"


@pytest.mark.system
async def test_votes_escalations_and_decisions_are_announced_with_a_link(own_shop, start_daemon, receiver):
    rule = '[[agents.helper.rules]]\ntool = "refund"\ndecision = "ask"\napprovers = "finance"\nquorum = 2\n'
    rule += 'escalate = [{ after_s = 0.1, to = "managers" }]\n'
    webhook = f'[webhook]\nurl = "http://127.0.0.1:{receiver.server_port}/hook"\nsecret = "{SECRET}"\n'
    options = own_shop.daemon_options(public_url="https://agents.example.com/")
    daemon, receiver.status = start_daemon(own_shop.config() + rule + webhook, **options), 204
    name = own_shop.script(Call("refund", {"amount": 900, "token": "hunter2hunter2"}), "Done.")

    async with daemon.client() as client:
        secrets = [
            (await client.create_token(it, "approve", groups="finance")).secret for it in ("ann", "bo")
        ]
        await client.start(name, session=name, agent="helper")
        await logged(client, name, "escalated")
        async with daemon.client(secrets[0]) as ann, daemon.client(secrets[1]) as bo:
            [first] = await pending(client, name)
            await ann.approve(first.id)
            await bo.approve(first.id, input=first.input | {"amount": 800})
            [second] = await pending(client, name)
            await ann.approve(second.id)
        await eventually(lambda: len({id for _, id, _ in receiver.received}) == 7)

    by_seq = {body["data"]["event"]["seq"]: body for *_, body in receiver.received}
    told = [(it["type"], it["data"].get("needs"), it["data"]["link"]) for _, it in sorted(by_seq.items())]
    one, other = (f"https://agents.example.com/requests/{it.id}" for it in (first, second))
    assert told == [
        ("approval.requested", "2 from finance", one),
        ("approval.escalated", "2 from finance or managers", one),
        ("approval.voted", "1 more from finance or managers", one),
        ("approval.decided", "1 more from finance or managers", one),
        ("approval.requested", "1 more from finance or managers", other),
        ("approval.decided", "", other),
        ("run.finished", None, f"https://agents.example.com/sessions/{name}"),
    ]
    assert "hunter2" not in str(receiver.received) and own_shop.journal(name) == [
        "refund 800 0 hunter2hunter2"
    ]


async def test_a_question_and_its_answer_are_announced(own_shop, start_daemon, receiver):
    webhook = f'\n[webhook]\nurl = "http://127.0.0.1:{receiver.server_port}/hook"\nsecret = "{SECRET}"\n'
    daemon, receiver.status = start_daemon(own_shop.config() + webhook, **own_shop.daemon_options()), 204
    name = own_shop.script(Call("ask_user", {"question": "Which colour?"}), "Done.")

    async with daemon.client() as client:
        await client.start(name, session=name)
        [question] = await pending(client, name)
        await client.answer(question.id, "green")
        await eventually(lambda: len({id for _, id, _ in receiver.received}) == 3)

    by_seq = {body["data"]["event"]["seq"]: body["type"] for *_, body in receiver.received}
    assert [by_seq[seq] for seq in sorted(by_seq)] == ["input.requested", "input.decided", "run.finished"]


async def test_a_newer_versions_event_is_left_for_a_replica_that_knows_it(
    storage_database, postgres, database_url, receiver, tmp_path, caplog
):
    url = f"http://127.0.0.1:{receiver.server_port}/hook"
    (config := tmp_path / "perdure.toml").write_text(f'[webhook]\nurl = "{url}"\nsecret = "{SECRET}"\n')
    newer = UnknownEvent(informational=True, body=b"\xfa\x3e\x00")  # Field 1007 of Event.
    await PostgresCheckpointer(storage_database, "default").append("s", [newer])
    sql = "insert into perdure.outbox (tenant, session_key, seq) select tenant, key, 1 from perdure.sessions"
    postgres.query(sql, url=database_url)

    agents = {"default": Agent(fake_provider([]))}
    async with serve(config, agents=agents, database=database_url, data_dir=tmp_path / "d"):
        await eventually(lambda: "webhook failed" in caplog.text)

    assert "newer version" in caplog.text and receiver.received == []
    assert len(postgres.query("select from perdure.outbox", url=database_url)) == 1
