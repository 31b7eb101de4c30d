"""DecisionService: the record."""

from perdure.kernel.events import Resolution
from perdure.server.api.checks import checked_time, one_of
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.streaming import frames
from perdure.storage.queries.decisions import DecisionFilter, list_decisions
from perdure.v1 import decisions_pb2 as pb


class DecisionService(Service):
    @rpc("view", confines=True)
    async def list_decisions(self, request: pb.ListDecisionsRequest, call: Call) -> bytes:
        wanted = DecisionFilter(
            request.search,
            request.by,
            call.agent_filter(request),
            request.tool,
            request.session,
            one_of("decision", request.decision, Resolution, ""),
            checked_time("since", request.since),
            checked_time("until", request.until),
        )
        is_complete = await self.backend.indexer.catch_up()
        page = await list_decisions(self.database, call.tenant, wanted, request.page_size, request.page_token)
        number = pb.ListDecisionsResponse.DECISIONS_FIELD_NUMBER
        rest = pb.ListDecisionsResponse(next_page_token=page.next_page_token, incomplete=not is_complete)
        return b"".join([*(frames.field(number, body) for body in page.items), rest.SerializeToString()])
