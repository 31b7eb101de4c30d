"""The gRPC services, one to a file. Each method turns a request into a kernel command or a read."""

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import ServiceDescriptor

from perdure.server.api.services.agents import AgentService
from perdure.server.api.services.approvals import ApprovalService
from perdure.server.api.services.base import Backend as Backend, Service
from perdure.server.api.services.decisions import DecisionService
from perdure.server.api.services.evals import EvalService
from perdure.server.api.services.executors import ExecutorService
from perdure.server.api.services.files import FileService
from perdure.server.api.services.relay import RelayService
from perdure.server.api.services.runs import RunService
from perdure.server.api.services.schedules import ScheduleService
from perdure.server.api.services.sessions import SessionService
from perdure.server.api.services.tasks import TaskService
from perdure.server.api.services.tokens import TokenService
from perdure.server.api.services.usage import UsageService
from perdure.server.api.services.users import UserService

# A service's descriptor is in the pool once its module has been imported.
SERVICES: dict[ServiceDescriptor, type[Service]] = {
    descriptor_pool.Default().FindServiceByName(f"perdure.v1.{service.__name__}"): service
    for service in (
        AgentService,
        ApprovalService,
        DecisionService,
        EvalService,
        ExecutorService,
        FileService,
        RelayService,
        RunService,
        ScheduleService,
        SessionService,
        TaskService,
        TokenService,
        UserService,
        UsageService,
    )
}
