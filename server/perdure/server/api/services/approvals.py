"""ApprovalService: the inbox."""

import contextlib
from collections import deque
from collections.abc import AsyncGenerator

from perdure.kernel import Always, InputRequest, RefusedError, Request
from perdure.kernel.internal import Answer
from perdure.server.api.checks import check_caps, check_reason, checked_json, checked_time, one_of
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.server.streaming.inbox import size_of, take_batch
from perdure.server.streaming.streams import Heartbeat
from perdure.server.streaming.viewer_memory import Account
from perdure.storage.queries.requests import Reader, RequestFilter, pending_requests
from perdure.v1 import approvals_pb2 as pb


class ApprovalService(Service):
    @rpc("view", confines=True)
    async def list_approvals(self, request: pb.ListApprovalsRequest, call: Call) -> pb.ListApprovalsResponse:
        if call.caller.only_chats and (request.tool or request.search or request.agent):
            raise RefusedError("forbidden", "the role 'chat' may not search requests")
        wanted = RequestFilter(
            call.agent_filter(request),
            request.session,
            request.tool,
            request.search,
            checked_time("asked_after", request.asked_after),
            checked_time("asked_before", request.asked_before),
        )
        reader = _reader(call) if request.answerable_first else None
        needs_index = bool(request.tool or request.search)
        is_indexed = bool(needs_index or reader) and await self.backend.indexer.catch_up()
        size = request.page_size or 50
        while True:
            page = await pending_requests(
                self.database, call.tenant, wanted, size, request.page_token, reader
            )
            fitting = take_batch(deque(page.items))
            if len(fitting) == len(page.items):
                return pb.ListApprovalsResponse(
                    requests=fitting,
                    next_page_token=page.next_page_token,
                    incomplete=needs_index and not is_indexed,
                )
            size = len(fitting)

    @rpc("view", confines=True)
    async def watch_approvals(
        self, request: pb.WatchApprovalsRequest, call: Call
    ) -> AsyncGenerator[bytes, None]:
        heartbeat, current = Heartbeat(self.heartbeat_s), False
        account = Account(self.backend.feeds.memory, call.tenant)
        watching = self.backend.inbox.watch(call.tenant, call.agent_filter(request), request.session)
        async with contextlib.aclosing(watching) as changes:
            async for change in changes:
                if request.session and (change.opened or change.updated or change.closed):
                    await call.admit(request.session)  # Someone else may have made it since the call began.
                unsent, updated = deque([*change.opened, *change.updated]), {it.id for it in change.updated}
                due = heartbeat.should_send(unsent or change.closed)
                while due:
                    while unsent and not await account.wait_for_room(size_of(unsent[0]), self.heartbeat_s):
                        yield pb.WatchApprovalsResponse(current=current).SerializeToString()
                    response = _response(take_batch(unsent, account.frame_bytes_max), updated)
                    if not (due := bool(unsent)):
                        current = True
                        response.closed.extend(change.closed)
                    response.current = current
                    frame = response.SerializeToString()
                    del response  # A message takes several times the memory of its bytes.
                    try:
                        account.hold(len(frame))
                        yield frame
                    finally:
                        account.hold(0)

    @rpc("view", confines=True)  # Which other role it takes depends on what is being answered.
    async def answer(self, request: pb.AnswerRequest, call: Call) -> pb.AnswerResponse:
        if not call.caller.has("run"):
            call.require("approve")
        missing = RefusedError(
            "not_found", f"there is no request {request.id!r}; `perdure approvals` lists them"
        )
        try:
            key = call.key(await call.admit(request.id.rpartition(".")[0], subagents_too=True))
        except RefusedError:
            raise missing from None
        checked_json("arguments", request.arguments or "{}")
        always: Always = one_of("always", request.always, Always, "")
        async with self.runtime.open(key) as hosted:
            if request.id not in hosted.session.state.requests:
                await hosted.session.journal.catch_up()
            state = hosted.session.state
            pending = state.requests.get(request.id)
            if pending is None and request.id not in state.resolved:
                raise missing
            if pending:
                _check_answer(pending, request, call, hosted.now())
            second_person = self.agents.needs_second_person(state)  # The rule may be newer than the request.
            command = Answer(
                request.id,
                request.allow,
                request.text,
                request.arguments,
                always,
                second_person,
                id=call.command_id(request.command_id),
                by=call.by,
                failed=request.failed,
                groups=call.caller.token.groups,
            )
            try:
                seq = await self.runtime.submit(key, command)
            except RefusedError as refusal:
                if refusal.code == "answered" and call.caller.only_chats:  # It says who answered, and how.
                    raise RefusedError("answered", f"request {request.id} is closed") from None
                raise
        if request.allow and isinstance(pending, InputRequest) and pending.budget:
            self.runtime.budgets.review()  # Other sessions may wait for the same budget.
        return pb.AnswerResponse(session=key[1], seq=seq)


def _response(batch: list[pb.PendingRequest], updated: set[str]) -> pb.WatchApprovalsResponse:
    return pb.WatchApprovalsResponse(
        opened=[it for it in batch if it.id not in updated], updated=[it for it in batch if it.id in updated]
    )


def _reader(call: Call) -> Reader | None:
    if not (call.caller.has("approve") or call.caller.has("run")):
        return None
    return Reader(call.by, call.caller.token.groups, approves=call.caller.has("approve"))


def _check_answer(pending: Request, answer: pb.AnswerRequest, call: Call, now: float) -> None:
    kind = pending.kind if isinstance(pending, InputRequest) else "approval"
    arguments = checked_json("arguments", answer.arguments or "{}")
    if kind != "question":
        call.require("approve")
    if kind in ("approval", "budget") and answer.allow and answer.text:
        # Or answering "no" would be leave to go ahead.
        raise RefusedError("invalid", f"request {answer.id} is not a question; approve it or deny it")
    if answer.failed and not (kind == "unknown_outcome" and answer.allow and answer.text):
        raise RefusedError("invalid", "only the real result of an unknown outcome can be marked as failed")
    if not answer.allow:
        check_reason(answer.text)
    if kind == "budget":
        check_caps(arguments)
    elif kind != "approval" and answer.allow and arguments:
        # Ignoring the edit would run the call again with arguments that the person did not want.
        raise RefusedError("invalid", f"request {answer.id} cannot be edited; answer it without input")
    if pending.deadline is not None and pending.deadline <= now:
        raise RefusedError("answered", f"request {answer.id} has expired", decision="expired", by="")
