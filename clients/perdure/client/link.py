"""One channel to one replica."""

import asyncio
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast
from urllib.parse import quote

import grpc

from perdure.client.discovery import Endpoint
from perdure.kernel import User
from perdure.v1 import (
    agents_pb2_grpc,
    approvals_pb2_grpc,
    decisions_pb2_grpc,
    evals_pb2_grpc,
    executors_pb2_grpc,
    files_pb2_grpc,
    runs_pb2_grpc,
    schedules_pb2_grpc,
    sessions_pb2_grpc,
    tasks_pb2_grpc,
    tokens_pb2_grpc,
    usage_pb2_grpc,
    users_pb2_grpc,
)

CONNECT_TIMEOUT_S = 5.0

_State = grpc.ChannelConnectivity
_OPTIONS = (
    ("grpc.keepalive_time_ms", 20_000),  # The daemon allows a ping every 10 s.
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.enable_retries", 0),
    # Otherwise a new channel would share the old one's connection, and its backoff.
    ("grpc.use_local_subchannel_pool", 1),
)


@dataclass(frozen=True, slots=True)
class Tls:
    """`name` is what the daemon's certificate must be for. If it is empty, that is the host."""

    credentials: grpc.ChannelCredentials
    name: str


def open_channel(api: ModuleType, endpoint: Endpoint, tls: Tls | None) -> Any:
    """`api` is `grpc.aio`, or `grpc` for a channel that blocks."""
    options: list[tuple[str, object]] = [*_OPTIONS, ("grpc.enable_http_proxy", int(not endpoint.is_loopback))]
    if not tls:
        return api.insecure_channel(endpoint.address, options)
    named = [("grpc.ssl_target_name_override", tls.name)] if tls.name else []
    return api.secure_channel(endpoint.address, tls.credentials, [*options, *named])


def caller_metadata(endpoint: Endpoint, user: User | None) -> tuple[tuple[str, str], ...]:
    caller = {"authorization": f"Bearer {endpoint.token}"} if endpoint.token else {}
    if user:
        caller |= {"perdure-user": quote(user.id), "perdure-issuer": quote(user.issuer)}
    return tuple(caller.items())


class Link:
    """A channel and its stubs. `users` counts the calls on it, so that it is never closed under one."""

    def __init__(self, endpoint: Endpoint, tls: Tls | None, user: User | None = None) -> None:
        self.endpoint = endpoint
        self.users = 0
        self.channel = cast(grpc.aio.Channel, open_channel(grpc.aio, endpoint, tls))
        self.runs = runs_pb2_grpc.RunServiceStub(self.channel)
        self.approvals = approvals_pb2_grpc.ApprovalServiceStub(self.channel)
        self.decisions = decisions_pb2_grpc.DecisionServiceStub(self.channel)
        self.sessions = sessions_pb2_grpc.SessionServiceStub(self.channel)
        self.files = files_pb2_grpc.FileServiceStub(self.channel)
        self.tasks = tasks_pb2_grpc.TaskServiceStub(self.channel)
        self.schedules = schedules_pb2_grpc.ScheduleServiceStub(self.channel)
        self.agents = agents_pb2_grpc.AgentServiceStub(self.channel)
        self.tokens = tokens_pb2_grpc.TokenServiceStub(self.channel)
        self.users_service = users_pb2_grpc.UserServiceStub(self.channel)
        self.evals = evals_pb2_grpc.EvalServiceStub(self.channel)
        self.executors = executors_pb2_grpc.ExecutorServiceStub(self.channel)
        self.usage = usage_pb2_grpc.UsageServiceStub(self.channel)
        self._authorization = caller_metadata(endpoint, user)

    async def connect(self) -> bool:
        """Whether the replica could be reached. Raises `TimeoutError` if it neither accepts nor refuses."""
        state = self.channel.get_state(try_to_connect=True)
        if state is not _State.READY:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                while state in (_State.IDLE, _State.CONNECTING):
                    await self.channel.wait_for_state_change(state)
                    state = self.channel.get_state(try_to_connect=True)
        return state is _State.READY

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """The token, and the caller's trace context if the program uses OpenTelemetry."""
        trace = sys.modules.get("opentelemetry.trace")
        if trace is None or not (span := trace.get_current_span().get_span_context()).is_valid:
            return self._authorization
        traceparent = f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"
        return (*self._authorization, ("traceparent", traceparent))
