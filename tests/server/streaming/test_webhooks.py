"""The webhook: signed, redacted, and delivered at least once."""

import base64
import http.server
import threading

import pytest
from standardwebhooks import Webhook

from tests.support.daemon import eventually
from tests.support.model_server import Call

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
        _, (other_id, ended) = await eventually(lambda: delivered(2))

    assert receiver.received[0][1] == id != other_id
    assert (asked["type"], asked["data"]["session"], ended["type"]) == (
        "approval.requested",
        name,
        "run.finished",
    )
    assert "hunter2" not in str(asked)
    assert ended["data"]["event"]["text"] == "Sent with [redacted]"
