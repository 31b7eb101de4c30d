"""What became of a request. A page asks when a card closes, which may have been while it was offline."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from perdure.client import Client, RefusedError, reveal
from perdure.kernel import default_redactor, events as e
from perdure.kernel.internal import shorten
from perdure.web.forms import number
from perdure.web.transcript import resolution

_PAGES_MAX = 10
_TEXT_CHARS_MAX = 300


async def outcome(request: Request, client: Client) -> Response:
    session, seq = request.path_params["session"], number(request.path_params["seq"], "seq")
    after_seq, asked = max(seq - 1, 0), None
    for _ in range(_PAGES_MAX):
        try:
            events = (await client.log_page(session, after_seq)).events
        except RefusedError as refusal:
            if refusal.code != "not_found":
                raise
            return JSONResponse({"text": "Its session was deleted."})
        if not events:
            break
        for event in events:
            if isinstance(event, e.Request) and event.seq == seq:
                asked = event
            elif isinstance(event, e.Resolved) and asked and event.id == asked.id:
                text = reveal(
                    shorten(default_redactor(resolution(event, asked)), _TEXT_CHARS_MAX), prose=True
                )
                return JSONResponse({"text": text, "decision": event.decision})
        after_seq = events[-1].seq
    return JSONResponse({"text": "No longer shown here. The session's page says more."})
