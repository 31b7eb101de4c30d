"""EvalService: what an eval runner needs beyond the ordinary API."""

import io
import sys
import time
from dataclasses import replace
from pathlib import Path

from perdure import kernel
from perdure.kernel.internal import CallBack, Log, NoopSandbox, read_stream, state_at, wake_time
from perdure.server.agents.replay_recording import parse_recording
from perdure.server.api.checks import checked_json
from perdure.server.api.rpc import Call, rpc
from perdure.server.api.services.base import Service
from perdure.tools import run_command
from perdure.v1 import evals_pb2 as pb, events_pb2
from perdure.wire import to_proto

_COMMAND_TIMEOUT_S, _COMMAND_TIMEOUT_MAX_S = 120.0, 3_600.0
_OUTPUT_CHARS_MAX = 900_000


class _WithOurPython:
    """No sandbox, but the same `python` that one with `python = true` has, for validation tests."""

    def wrap(self, command: kernel.Command) -> kernel.Command:
        path = f"{Path(sys.executable).parent}:{command.env['PATH']}"
        return replace(command, env={**command.env, "PATH": path})


class _LongOutput:
    """A test report is for people, so it may be far longer than the output that a model is shown."""

    def __init__(self) -> None:
        self._text = io.StringIO()

    def add(self, text: str) -> None:
        if self._text.tell() <= _OUTPUT_CHARS_MAX:
            self._text.write(text)

    def whole(self) -> str:
        """All of it, or nothing if there was too much."""
        return self._text.getvalue() if self._text.tell() <= _OUTPUT_CHARS_MAX else ""


class EvalService(Service):
    @rpc("admin", timeout_s=120.0)
    async def put_files(self, request: pb.PutFilesRequest, call: Call) -> pb.PutFilesResponse:
        key, command_id = call.key(request.session), call.command_id(request.command_id)
        state = await self._idle_state(request.session, call)
        if command_id in state.commands:
            return pb.PutFilesResponse(seq=state.commands[command_id])
        workspace = self.agents.workspace(self.agents.resolve(state.agent))
        if workspace.folder:  # A fixture would overwrite real files, and later attempts see the tests.
            raise kernel.RefusedError(
                "state", "this agent's sessions share one workspace: use one that has its own"
            )
        try:
            changes = await workspace.put(*key, dict(request.files))
        except ValueError as error:
            raise kernel.RefusedError("invalid", str(error)) from None
        command = Log(kernel.WorkspaceChanged(changes, baseline=True), id=command_id, by=call.by)
        return pb.PutFilesResponse(seq=await self.runtime.submit(key, command))

    @rpc("admin", timeout_s=_COMMAND_TIMEOUT_MAX_S + 60)
    async def run_command(self, request: pb.RunCommandRequest, call: Call) -> pb.RunCommandResponse:
        key, timeout_s = call.key(request.session), request.timeout_s or _COMMAND_TIMEOUT_S
        if not 0 < timeout_s <= _COMMAND_TIMEOUT_MAX_S:
            raise kernel.RefusedError("limit", f"timeout_s is at most {_COMMAND_TIMEOUT_MAX_S:g}")
        state = await self._idle_state(request.session, call)
        sandbox, workspace = self.agents.agent_for(state).sandbox, self.agents.workspace(state.agent)
        try:
            folder = await workspace.prepare(*key, await self.log_of(call).read(key[1]))
            sandbox = _WithOurPython() if isinstance(sandbox, NoopSandbox) else sandbox
            output = _LongOutput()
            result = await run_command(sandbox, folder, request.command, timeout_s, on_output=output.add)
        except (ValueError, kernel.ToolError) as error:
            raise kernel.RefusedError("invalid", str(error)) from None
        return to_proto(replace(result, output=output.whole() or result.output), pb.RunCommandResponse)

    @rpc("admin")
    async def start_recorded(self, request: pb.StartRecordedRequest, call: Call) -> pb.StartRecordedResponse:
        checked_json("recording", request.recording)
        parse_recording(request.recording)
        session = await self.create(call, request, request.recording)
        return pb.StartRecordedResponse(session=session)

    @rpc("admin", timeout_s=_COMMAND_TIMEOUT_MAX_S)
    async def complete(self, request: pb.CompleteRequest, call: Call) -> pb.CompleteResponse:
        model = (
            self.agents.agent_for(kernel.State(agent=self.agents.resolve(""))).model
            if not request.model
            else self.agents.model(request.model)
        )
        schema = checked_json("response_schema", request.response_schema) if request.response_schema else None
        question = kernel.ModelRequest(
            (kernel.Message.user(request.prompt),), request.system, response_schema=schema
        )
        try:
            if prepare := getattr(model, "prepare", None):
                await prepare()
            response = await read_stream(model, question)
        except (kernel.ProviderError, kernel.CodecError) as error:
            raise kernel.RefusedError("state", str(error)) from None
        if response.finish_reason in ("length", "refusal"):
            raise kernel.RefusedError(
                "state", f"{model.id} did not finish its answer: {response.finish_reason}"
            )
        return pb.CompleteResponse(
            text=response.message.text, usage=to_proto(response.usage, events_pb2.Usage)
        )

    @rpc("admin")
    async def move_clock(self, request: pb.MoveClockRequest, call: Call) -> pb.MoveClockResponse:
        seconds = request.seconds
        if not request.HasField("seconds"):
            await self.existing(call.key(request.session))
            state = await state_at(self.log_of(call), request.session)
            if request.command_id in state.commands:
                return pb.MoveClockResponse(seq=state.commands[request.command_id])
            if (wake_at := wake_time(state)) is None:
                raise kernel.RefusedError("state", f"session {request.session!r} waits for no deadline")
            seconds = max(wake_at - time.time(), 0.001)
        return pb.MoveClockResponse(seq=await self.submit(request, call, Log(kernel.ClockMoved(seconds))))

    @rpc("admin")
    async def answer_callback(
        self, request: pb.AnswerCallbackRequest, call: Call
    ) -> pb.AnswerCallbackResponse:
        await self.existing(key := call.key(request.session))
        command = CallBack(request.id, request.data, by=call.by)
        return pb.AnswerCallbackResponse(seq=await self.runtime.submit(key, command))

    async def _idle_state(self, session: str, call: Call) -> kernel.State:
        await self.existing(call.key(session))
        state = await state_at(self.log_of(call), session)
        if not state.idle:
            raise kernel.RefusedError("busy", "the session has a run or task open; wait for it or cancel it")
        return state
