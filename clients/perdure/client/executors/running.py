"""One claimed call, from its arguments to its result."""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, cast

from perdure.kernel import SessionCreated, State, Tool, ToolCall, ToolContext, ToolError, ToolOutput, User
from perdure.kernel.internal import (
    Lifespan,
    describe,
    dump_json,
    input_for_tool,
    log_tool_fault,
    outcome_unknown,
    prepare,
    same_json,
    shorten,
    to_output,
)
from perdure.v1.executors_pb2 import RemoteCall
from perdure.wire import from_proto


async def run_call(
    tool: Tool, call: RemoteCall, on_late: Callable[[str], object], lifespan: Lifespan | None
) -> ToolOutput:
    """`on_late` gets the result of a thread that outlives the wait for it."""
    timeout = asyncio.timeout(call.timeout_s)
    try:
        with _span(call), lifespan.in_use() if lifespan else contextlib.nullcontext() as deps:
            sent = ToolCall(tool.name, call.arguments, call.call_id)
            prepared = prepare(tool, sent)
            if changed := _changes(sent.input, prepared.call.input, prepared.parsed):
                return _not_as_judged(tool.name, changed)
            elsewhere = cast(Any, _Elsewhere(call, on_late))
            ctx = _RemoteContext(
                elsewhere, elsewhere, prepared.call, tool, prepared, deps, call.idempotency_key
            )
            async with timeout:
                return to_output(await tool.execute(input_for_tool(prepared), ctx))
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        return ToolOutput("Something that the tool was waiting for was cancelled.", "failed")
    except (Exception, SystemExit) as error:
        if timeout.expired():
            return ToolOutput(outcome_unknown(f"the limit of {call.timeout_s:g} s passed"), "unknown")
        log_tool_fault(tool.name, error)
        return ToolOutput(describe(error), "failed")


def _changes(judged: dict[str, Any], input: dict[str, Any], parsed: Any) -> dict[str, Any]:
    """The daemon knows only the schema, so nobody has judged what a validator or a default factory makes."""
    keys = [key for key in input if key not in judged or not same_json(input[key], judged[key])]
    if keys and parsed:
        keys = [key for key in keys if key in parsed.differences_from(judged)]
    return {key: input[key] for key in keys if key in judged or input[key] not in (None, [], {})}


def _not_as_judged(tool: str, changes: dict[str, Any]) -> ToolOutput:
    return ToolOutput(
        f"The call did not run: {tool} would use {shorten(dump_json(changes), 2_000)}, which is not what was "
        "checked. Call it again with exactly those values.",
        "failed",
    )


@dataclass(slots=True)
class _RemoteContext(ToolContext):
    key: str = field(default="", repr=False)

    @property
    def idempotency_key(self) -> str:
        return self.key

    def write(self, text: str) -> None:
        """Live output does not leave the executor."""


class _Elsewhere:
    """Stands for the session, of which an executor knows only what came with the call."""

    def __init__(self, call: RemoteCall, on_late: Callable[[str], object]) -> None:
        user = from_proto(call.user, User) if call.HasField("user") else None
        self.session_id, self.tenant, self.report_late = call.session, call.tenant, on_late
        self.state = State(
            created=SessionCreated("", user=user, context=call.context, labels=tuple(call.labels))
        )

    def leave_work_running(self) -> None:
        """There is no state to keep for it."""

    async def check_reparsed(
        self, ctx: ToolContext, given: dict[str, Any], reparsed: Any
    ) -> ToolOutput | None:
        judged = ctx.call.input
        passed_on = [key for key in given if key in judged and same_json(given[key], judged[key])]
        changed = [key for key in reparsed.differences_from(given) if key in passed_on]
        if changed:
            return ToolOutput(
                f"Denied: nobody has checked what this tool makes of {', '.join(changed)}.", "denied"
            )
        return None

    def __getattr__(self, name: str) -> Any:
        raise ToolError(
            "A tool that runs outside the daemon can read only deps, user, context, labels, tenant, "
            "session_id, call_id and idempotency_key from its context. "
            "It cannot ask, wait, take steps or start tasks."
        )


def _span(call: RemoteCall) -> AbstractContextManager[object]:
    if not call.traceparent or "opentelemetry.trace" not in sys.modules:  # Then nothing here is traced.
        return contextlib.nullcontext()
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return trace.get_tracer("perdure").start_as_current_span(
        f"execute_tool {call.tool}",
        TraceContextTextMapPropagator().extract({"traceparent": call.traceparent}),
        trace.SpanKind.CONSUMER,
        {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": call.tool,
            "gen_ai.tool.call.id": call.call_id,
        },
        record_exception=False,  # Its message may hold arguments, which spans do not get unless asked.
        set_status_on_exception=False,
    )
