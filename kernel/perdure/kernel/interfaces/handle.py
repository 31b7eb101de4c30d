"""All that a context may know of the runtime: its job's handle on the session, and the agent's parts."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

from perdure.kernel.core.commands import SessionCommand
from perdure.kernel.core.state import State
from perdure.kernel.events import StepStarted, StoredEvent, WaitOpened
from perdure.kernel.interfaces.background import TaskRegistry
from perdure.kernel.interfaces.strategies import ModelProvider, PermissionPolicy, Sandbox, ToolCallCodec
from perdure.kernel.interfaces.thread import LoopThread
from perdure.kernel.types.redaction import Redactor


class Handle(Protocol):
    """A running job's way to its session. `runtime.effect.Effect` is the one implementation."""

    session_id: str
    tenant: str
    durable: bool  # Whether the session is hosted, so that others can reach it.
    closed: bool  # The job has ended or been given up on, and may record nothing more.
    parked: bool  # Its call has begun to unwind.
    current_pass: Any  # What `steps` keeps of this pass of its call.
    thread: LoopThread
    tasks: TaskRegistry
    observers: Sequence[object]
    results_used: set[str]  # The closed waits that this pass of a call has taken, by id.
    passed_gates: dict[int, Any]  # The gates that this pass has come through, with what each judged.

    @property
    def state(self) -> State: ...
    def now(self) -> float: ...
    def new_request_id(self) -> str: ...
    def needs_second_person(self) -> bool: ...
    def record(self, *events: StoredEvent) -> None: ...
    def post(self, command: SessionCommand) -> None: ...
    async def commit(self) -> None: ...
    async def read_log(
        self, since_seq: int, limit: int | None, session: str = ""
    ) -> Sequence[StoredEvent]: ...
    def park(self, opened: WaitOpened) -> NoReturn: ...
    async def wait(self, opened: WaitOpened | None) -> None: ...
    async def begin_step(self, start: StepStarted) -> None: ...
    async def callback_url(self, callback_id: str) -> str: ...
    def report_late(self, content: str) -> None: ...
    def leave_work_running(self) -> None: ...


class Gate(Protocol):
    @property
    def policy(self) -> PermissionPolicy: ...
    @property
    def dry_run(self) -> bool: ...
    @property
    def deadline_s(self) -> float | None: ...
    @property
    def redactor(self) -> Redactor: ...


class Parts(Protocol):
    """An agent's parts, fixed for one turn. `runtime.plan.Plan` is the one implementation."""

    name: str
    model: ModelProvider
    codec: ToolCallCodec
    sandbox: Sandbox
    middleware: Sequence[object]
    tools: Mapping[str, object]
    redactor: Redactor
    gates: Sequence[Gate]  # Those that enforce, among the middleware and then `last_gate`.
    last_gate: Gate | None
    approval_deadline_s: float | None
    check_reparsed: Callable[..., Awaitable[object]]  # The gate's, for the tools that lie below it.

    @property
    def context_window(self) -> int: ...
