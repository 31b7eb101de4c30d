"""A context for a tool's unit tests, which need no agent, no model and no event loop."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

from perdure.kernel import events as e
from perdure.kernel.core.fold import apply
from perdure.kernel.core.handle import session_created
from perdure.kernel.core.state import State
from perdure.kernel.interfaces.background import BackgroundTasks
from perdure.kernel.interfaces.handle import Handle
from perdure.kernel.interfaces.resumable import Seconds
from perdure.kernel.interfaces.tool import ToolContext
from perdure.kernel.library.agent import Agent, create_background_tasks
from perdure.kernel.testing.fake import FakeProvider
from perdure.kernel.tools.functions import FunctionTool
from perdure.kernel.types.errors import WaitTimeoutError
from perdure.kernel.types.messages import Message, ToolCall
from perdure.kernel.types.text import dump_json, parse_json
from perdure.kernel.types.users import User

_T = TypeVar("_T")


def tool_context(
    deps: Any = None,
    *,
    user: User | str | None = None,
    context: Mapping[str, Any] | None = None,
    labels: Mapping[str, str] | None = None,
    answers: Iterable[str] = (),
    signals: Mapping[str, Any] | None = None,
) -> ToolContext[Any]:
    """Make the context of one call, to pass to a tool in its unit test.

    Steps run, and sleeps return at once. Questions get `answers` in order. A wait for a signal or a callback
    gets the data in `signals` under its topic or name, and otherwise times out at once.
    """
    tool = FunctionTool(lambda: None, name="tool", resumable=True)
    call = ToolCall(tool.name, id="call00001")
    who = User(user) if isinstance(user, str) else user
    handle = _Recorder()
    handle.record(
        session_created("", who, dump_json(dict(context or {})), labels or {}, ""),
        e.RunStart(1),
        e.TurnStart(1),
        e.MessageEvent(Message.assistant(call)),
        e.ToolCallStart(call.id, retry_safe=True),
    )
    plan = Agent(FakeProvider([])).plan()
    script = _Script(deque([answers] if isinstance(answers, str) else answers), dict(signals or {}))
    return _ScriptedContext(cast(Handle, handle), plan, call, tool, deps=deps, script=script)


@dataclass
class _Script:
    answers: deque[str]
    signals: dict[str, Any]
    tasks: BackgroundTasks | None = None


@dataclass(slots=True)
class _ScriptedContext(ToolContext[Any]):
    """What would park is answered from the script. A gap in it fails the test, and is no `ToolError`."""

    script: _Script = field(kw_only=True)

    @property
    def background(self) -> BackgroundTasks:
        self.script.tasks = self.script.tasks or create_background_tasks()
        return self.script.tasks

    def write(self, text: str) -> None:
        pass

    async def ask(
        self, prompt: str, options: Sequence[str] = (), *, timeout_s: Seconds | None = None, key: str = ""
    ) -> str:
        if not self.script.answers:
            raise AssertionError(f"tool_context has no answer left for {prompt!r}")
        return self.script.answers.popleft()

    async def _sleep(self, name: str, deadline: float, ends_on_steer: bool) -> bool:
        return True

    async def _receive(
        self, kind: e.WaitKind, name: str, topic: str, timeout_s: Seconds | None, ends_on_steer: bool = False
    ) -> Any:
        for key in (name, topic):
            if key in self.script.signals:
                return parse_json(dump_json(self.script.signals[key]))
        if timeout_s is None:
            raise AssertionError(f"tool_context has no {kind} for {name!r}, so the tool would wait for ever")
        raise WaitTimeoutError(f"No {kind} came for {name!r} in time.")


class _AnyThread:
    def call(self, action: Callable[[], _T]) -> _T:
        return action()

    def block_on(self, method: str, work: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run(work)


class _Recorder:
    """As much of a `Handle` as a call uses short of parking."""

    tenant = "default"
    durable = closed = parked = False
    current_pass = None
    thread = _AnyThread()
    now = staticmethod(time.time)

    def __init__(self) -> None:
        self.session_id = secrets.token_hex(6)
        self.state = State()
        self._events: list[e.StoredEvent] = []

    def record(self, *events: e.StoredEvent) -> None:
        for event in events:
            self._events.append(replace(event, seq=self.state.seq + 1, time=self.now()))
            apply(self.state, self._events[-1])

    async def commit(self) -> None:
        pass

    async def begin_step(self, start: e.StepStarted) -> None:
        self.record(start)

    async def read_log(self, since_seq: int, limit: int | None) -> Sequence[e.StoredEvent]:
        return self._events[since_seq:][:limit]

    async def callback_url(self, callback_id: str) -> str:
        return f"http://callbacks.invalid/{callback_id}"

    def leave_work_running(self) -> None:
        pass

    def report_late(self, content: str) -> None:
        pass
