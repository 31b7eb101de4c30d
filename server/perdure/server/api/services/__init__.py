"""The gRPC services, one to a file. Each method turns a request into a kernel command or a read."""

from google.protobuf.descriptor import ServiceDescriptor

from perdure.server.api.services.agents import AgentService
from perdure.server.api.services.approvals import ApprovalService
from perdure.server.api.services.base import Backend, Service
from perdure.server.api.services.decisions import DecisionService
from perdure.server.api.services.evals import EvalService
from perdure.server.api.services.relay import RelayService
from perdure.server.api.services.runs import RunService
from perdure.server.api.services.sessions import SessionService
from perdure.server.api.services.tasks import TaskService
from perdure.server.api.services.tokens import TokenService
from perdure.v1 import (
    agents_pb2,
    approvals_pb2,
    decisions_pb2,
    evals_pb2,
    relay_pb2,
    runs_pb2,
    sessions_pb2,
    tasks_pb2,
    tokens_pb2,
)

SERVICES: dict[ServiceDescriptor, type[Service]] = {
    module.DESCRIPTOR.services_by_name[service.__name__]: service
    for module, service in (
        (agents_pb2, AgentService),
        (approvals_pb2, ApprovalService),
        (decisions_pb2, DecisionService),
        (evals_pb2, EvalService),
        (relay_pb2, RelayService),
        (runs_pb2, RunService),
        (sessions_pb2, SessionService),
        (tasks_pb2, TaskService),
        (tokens_pb2, TokenService),
    )
}

__all__ = ["SERVICES", "Backend"]
