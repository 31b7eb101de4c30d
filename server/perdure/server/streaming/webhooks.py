"""Announcing requests, what becomes of them, and finished runs to the webhook, at least once each."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING
from urllib.parse import quote

from standardwebhooks import Webhook

from perdure.kernel import default_redactor, events as e, still_needed
from perdure.kernel.internal import dump_json
from perdure.machine.logs import get_logger
from perdure.server.config import WebhookConfig
from perdure.server.failures import reported
from perdure.server.hints import Hints
from perdure.storage import Database, StorageError
from perdure.storage.commits.writes import Commit
from perdure.storage.queries import outbox
from perdure.wire import event_to_json

if TYPE_CHECKING:
    import httpx2

_TYPES = {
    "approval_request": "approval.requested",
    "vote": "approval.voted",
    "escalated": "approval.escalated",
    "approval_resolved": "approval.decided",
    "input_request": "input.requested",
    "input_resolved": "input.decided",
    "done": "run.finished",
}
_TIMEOUT_S = 15.0
_LEASE_S = _TIMEOUT_S + 5
_DELAY_MAX_S = 3_600.0
_ATTEMPTS_MAX = 85  # With delays that double from a second to an hour, about three days.

log = get_logger()


class Announcer:
    def __init__(
        self, database: Database, webhook: WebhookConfig, poll_interval_s: float, console: str
    ) -> None:
        self._database = database
        self._url = str(webhook.url)
        self._console = console.rstrip("/")
        self._signer = Webhook(webhook.secret.get_secret_value())
        self._queued = Hints[None](poll_interval_s)
        database.on_commit.append(self._on_commit)

    async def keep_announcing(self) -> None:
        import httpx2

        async with httpx2.AsyncClient(timeout=_TIMEOUT_S) as http:
            while True:
                await self._queued.take()
                with reported("sending webhooks", StorageError):  # What was taken falls due again.
                    while entries := await outbox.take_announcements(self._database, lease_s=_LEASE_S):
                        await asyncio.gather(*(self._announce(http, entry) for entry in entries))

    async def _announce(self, http: "httpx2.AsyncClient", entry: outbox.OutboxEntry) -> None:
        problem = await self._post(http, entry)
        if problem and entry.attempts < _ATTEMPTS_MAX:
            log.warning("webhook failed", problem=problem, session=entry.session, attempt=entry.attempts)
            delay_s = min(self._queued.poll_interval_s * 2 ** (entry.attempts - 1), _DELAY_MAX_S)
            return await outbox.postpone_announcement(self._database, entry, delay_s)
        if problem:
            log.error("webhook given up", problem=problem, session=entry.session, seq=entry.event.seq)
        await outbox.finish_announcement(self._database, entry)

    async def _post(self, http: "httpx2.AsyncClient", entry: outbox.OutboxEntry) -> str:
        """Return what went wrong, if anything. The URL may hold a secret, so it is never named."""
        if entry.event.type not in _TYPES:  # In a rolling upgrade, another replica may get the next attempt.
            return "the event is from a newer version of perdure"
        id, now, body = f"msg_{entry.id}", datetime.now(UTC), _body(entry, self._console)
        headers = {
            "content-type": "application/json",
            "webhook-id": id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(id, now, body),
        }
        try:
            async with (
                asyncio.timeout(_TIMEOUT_S),
                http.stream("POST", self._url, content=body, headers=headers) as reply,
            ):
                return "" if reply.is_success else f"HTTP {reply.status_code}"
        except Exception as error:
            return type(error).__name__

    def _on_commit(self, commit: Commit) -> None:
        if commit.change.announced:
            self._queued.wake()


def _body(entry: outbox.OutboxEntry, console: str) -> str:
    stored = entry.event
    if isinstance(stored, e.ApprovalResolved):  # An edit's `arguments` have their secrets put back.
        stored = replace(stored, arguments=stored.shown)
    event = event_to_json(stored)
    arguments = event.get("arguments")  # Redacted already, by whichever redactor the agent has.
    data = {
        "tenant": entry.tenant,
        "session": entry.session,
        "agent": entry.agent,
        "ancestors": entry.ancestors,
        "event": default_redactor(event) | ({"arguments": arguments} if arguments else {}),
    }
    page = f"sessions/{quote(entry.session, safe='')}"
    if isinstance(stored, e.Request | e.WaitProgressed | e.Resolved):
        page = f"requests/{quote(stored.id, safe='')}"
        is_over = isinstance(stored, e.Resolved) and stored.decision != "edited"
        data["needs"] = "" if is_over else still_needed(stored.requirements)
    if console:
        data["link"] = f"{console}/{page}"
    timestamp = datetime.fromtimestamp(entry.event.time, UTC).isoformat()
    return dump_json({"type": _TYPES[entry.event.type], "timestamp": timestamp, "data": data})
