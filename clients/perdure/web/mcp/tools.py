"""The tools that a caller is offered, and what each does."""

import asyncio
import hashlib
import json
import re
from typing import Annotated, Any

from mcp import MCPError, types
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from perdure.client import AgentInfo, Client, ClientError, RefusedError, Token
from perdure.kernel.internal import shorten
from perdure.web.mcp.runs import Handle, Report, Run

WAIT_S = 25

_GIVE_UP_S = 50  # Clients give up at 60 s, and would then never learn the handle.
_NAME_CHARS_MAX = 48  # Model APIs take 64, and a client puts the server's name in front.
_ROLES_THAT_RUN = {"run", "chat", "admin"}
_REPORT_SCHEMA = TypeAdapter(Report).json_schema()

_Text = Annotated[str, Field(min_length=1)]
_Handle = Annotated[str, Field(description="The run's handle, exactly as a result gave it.")]


class _Arguments(BaseModel):
    # With a misspelt `idempotency_key` ignored, a retry would run twice.
    model_config = ConfigDict(extra="forbid")

    wait_s: float = Field(
        WAIT_S,
        ge=0,
        description=f"How many seconds to wait for the answer. More than {WAIT_S} counts as {WAIT_S}.",
    )


class _Ask(_Arguments):
    prompt: _Text = Field(description="The task or question, with all that the agent needs to know.")
    handle: str = Field(
        "", description="To go on with a conversation, the handle of its last run, which must have ended."
    )
    idempotency_key: str = Field(
        "",
        max_length=256,
        description="Any unique text. A repeat of this call with the same key starts no second run.",
    )


class _Read(_Arguments):
    handle: _Handle


class _Answer(_Arguments):
    handle: _Handle
    question_id: str = Field(description="The `id` of one of the run's `questions`.")
    answer: _Text


class _Cancel(_Arguments):
    handle: _Handle


_RUN_TOOLS: dict[str, tuple[type[_Read | _Answer | _Cancel], str]] = {
    "read_run": (_Read, "Wait for a run that has not ended, and get its answer or its status."),
    "answer_question": (
        _Answer,
        "Answer a question that a run has asked, then wait for the run. This cannot approve anything.",
    ),
    "cancel_run": (_Cancel, "Stop a run. What its tools have already done is not undone."),
}


class Tools:
    """One caller's tools. The listing follows their roles, but it is the daemon that enforces them."""

    def __init__(self, client: Client, caller: Token) -> None:
        self._client = client
        self._caller = caller
        self._may_run = bool(_ROLES_THAT_RUN.intersection(caller.roles))

    async def list(self) -> list[types.Tool]:
        tools = []
        for name, agent in (await self._agents()).items():
            about = f"Give a task to the agent {agent.name!r}. {agent.description}".strip()
            outcome = f"Waits up to {WAIT_S} s, then gives the answer, or a handle for read_run."
            tools.append(_tool(name, _Ask, f"{about}\n\n{outcome}"))
        names = list(_RUN_TOOLS) if self._may_run else ["read_run"]
        return tools + [_tool(name, *_RUN_TOOLS[name]) for name in names]

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        """A failure is a result, which the calling model can read. Only an unknown tool is raised."""
        began = asyncio.get_running_loop().time()
        arguments = {key: value for key, value in arguments.items() if value is not None}  # As if left out.
        run: Run | None = None
        try:
            async with asyncio.timeout(_GIVE_UP_S):
                given: _Arguments
                if name in _RUN_TOOLS:
                    given = on_run = _RUN_TOOLS[name][0].model_validate(arguments)
                    run = Run(self._client, Handle.parse(on_run.handle))
                elif agent := (await self._agents()).get(name):
                    given = asked = _Ask.model_validate(arguments)
                    run = await self._start(agent.name, asked)
                else:
                    raise MCPError(types.INVALID_PARAMS, f"This caller has no tool {shorten(name, 100)!r}.")
                if isinstance(given, _Answer):
                    await run.answer(given.question_id, given.answer)
                elif isinstance(given, _Cancel):
                    await run.cancel()
                report = await run.report(began + min(given.wait_s, WAIT_S))
        except ValidationError as error:
            first = error.errors()[0]
            return _failure(f"Invalid argument {shorten(str(first['loc'][0]), 100)!r}: {first['msg']}.")
        except (RefusedError, ClientError, TimeoutError) as error:
            return _failure(_explained(error, run, is_new=name not in _RUN_TOOLS))
        is_wanted = isinstance(given, _Cancel) and report["status"] == "cancelled"
        return types.CallToolResult(
            content=[types.TextContent(text=json.dumps(report, ensure_ascii=False))],
            structured_content=dict(report),
            is_error="error" in report and not is_wanted,
        )

    async def _agents(self) -> dict[str, AgentInfo]:
        agents = await self._client.agents() if self._may_run else []
        return {tool_name(agent.name): agent for agent in agents}

    async def _start(self, agent: str, given: _Ask) -> Run:
        session = Handle.parse(given.handle).session if given.handle else None
        if session:
            await self._client.session(session)  # Or a mistyped handle would begin a new conversation.
        command_id = None
        if given.idempotency_key:  # Models choose keys such as "1", so a key alone must not find a run.
            call = [self._caller.name, agent, session, given.prompt, given.idempotency_key]
            command_id = f"mcp-{_digest(json.dumps(call))[:32]}"
        try:
            receipt = await self._client.start(
                given.prompt, session=session, agent=agent, if_busy="reject", command_id=command_id
            )
        except RefusedError as refusal:
            if refusal.code != "busy" or not session:
                raise
            raise RefusedError("busy", "that conversation has a run open; wait for it or cancel it") from None
        return Run(self._client, Handle(receipt.session, receipt.seq))


def tool_name(agent: str) -> str:
    """An agent may be called anything. A name that model APIs would refuse is altered, and kept distinct."""
    name = f"ask_{agent}"
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if plain == name and len(name) <= _NAME_CHARS_MAX:
        return name
    return f"{plain[: _NAME_CHARS_MAX - 9]}_{_digest(agent)[:8]}"


def _tool(name: str, arguments: type[_Arguments], description: str) -> types.Tool:
    schema = arguments.model_json_schema()
    del schema["title"]
    return types.Tool(
        name=name,
        description=description,
        input_schema=schema,
        output_schema=_REPORT_SCHEMA,
        annotations=types.ToolAnnotations(read_only_hint=arguments is _Read),
    )


def _explained(error: Exception, run: Run | None, *, is_new: bool) -> str:
    cause = str(error) or "The daemon did not answer in time"
    cause = f"{cause[0].upper()}{cause[1:].rstrip('.')}."
    if run and (is_new or not isinstance(error, RefusedError)):
        return f"{cause} The run may be going on: call read_run with the handle {run.handle}."
    if isinstance(error, RefusedError):
        return cause
    return f"{cause} The run may have started. Calling again is safe only with the same idempotency_key."


def _failure(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=message)], is_error=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
