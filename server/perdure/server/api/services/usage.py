"""UsageService: what the model calls cost, and feedback on the replies."""

import contextlib
import math
import re
from datetime import date

from perdure.kernel import Feedback, MessageEvent, RefusedError
from perdure.kernel.internal import Log
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.sessions.hosted import Key
from perdure.storage.queries.usage import list_ratings, usage_report
from perdure.storage.reads import SEQ_MAX, read_latest
from perdure.v1 import usage_pb2 as pb
from perdure.wire import to_proto

_ROWS = 1000
_EVENTS_SEARCHED_MAX = 50


class UsageService(Service):
    @rpc("view")
    async def get_usage(self, request: pb.GetUsageRequest, call: Call) -> pb.GetUsageResponse:
        since, until = _day("since", request.since, date.min), _day("until", request.until, date.max)
        if since > until:
            raise RefusedError("invalid", f"the first day, {since}, is after the last, {until}")
        is_complete = await self.backend.meter.catch_up()
        report = await usage_report(
            self.database,
            call.tenant,
            request.by or "day",
            since,
            until,
            request.user,
            request.limit or _ROWS,
        )
        response = to_proto(report, pb.GetUsageResponse)
        response.incomplete = not is_complete
        return response

    @rpc("run")
    async def give_feedback(self, request: pb.GiveFeedbackRequest, call: Call) -> pb.GiveFeedbackResponse:
        key = call.key(request.session)
        await self.existing(key)
        if not request.HasField("score"):
            raise RefusedError("invalid", "give a score")
        feedback = Feedback(await self._reply_at(key, request.at_seq), request.score, request.comment)
        return pb.GiveFeedbackResponse(seq=await self.submit(request, call, Log(feedback)))

    @rpc("view")
    async def list_feedback(self, request: pb.ListFeedbackRequest, call: Call) -> pb.ListFeedbackResponse:
        least = request.min_score if request.HasField("min_score") else None
        most = request.max_score if request.HasField("max_score") else None
        if any(math.isnan(it or 0) for it in (least, most)):
            raise RefusedError("invalid", "a score is a number")
        session = request.session and call.key(request.session)[1]
        is_complete = await self.backend.meter.catch_up()
        page = await list_ratings(
            self.database, call.tenant, session, least, most, request.page_size, request.page_token
        )
        return pb.ListFeedbackResponse(
            ratings=[to_proto(it, pb.Rating) for it in page.items],
            next_page_token=page.next_page_token,
            incomplete=not is_complete,
        )

    async def _reply_at(self, key: Key, seq: int) -> int:
        """The reply that is event `seq`, or the last of the run that ended there, or with 0 the latest."""
        kinds = ("message", "run_start", "done")
        events = await read_latest(self.database, *key, kinds, seq or SEQ_MAX, _EVENTS_SEARCHED_MAX)
        for event in events if not seq or (events and events[0].seq == seq) else ():
            if isinstance(event, MessageEvent) and event.origin == "model" and event.message.text.strip():
                return event.seq
            if seq and (event.type == "run_start" or events[0].type != "done"):
                break
        raise RefusedError(
            "invalid", f"event {seq} is not a reply" if seq else "there is no recent reply to score"
        )


def _day(name: str, text: str, default: date) -> date:
    if re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        with contextlib.suppress(ValueError):
            return date.fromisoformat(text)
    if text:
        raise RefusedError("invalid", f"{name} is a date such as 2026-01-31, not {text!r:.40}")
    return default
