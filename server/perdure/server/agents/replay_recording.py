"""A captured session, as `StartRecorded` takes it. docs/evals.md describes each kind of step."""

import functools
from typing import Annotated, Any, Literal

from pydantic import Base64Bytes, BaseModel, ConfigDict, Discriminator, Tag, ValidationError

from perdure.kernel import (
    BackgroundStatus,
    DocumentBlock,
    ImageBlock,
    Message,
    RefusedError,
    ToolCall,
    ToolStatus,
)
from perdure.kernel.internal import dump_json, same_json


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _Image(_Part):
    media_type: str
    base64: Base64Bytes


class _WithImages(_Part):
    images: tuple[_Image, ...] = ()

    @property
    def image_blocks(self) -> tuple[ImageBlock, ...]:
        return tuple(ImageBlock(image.media_type, image.base64) for image in self.images)


class _Document(_Image):
    name: str


class _WithFiles(_WithImages):
    documents: tuple[_Document, ...] = ()

    @property
    def blocks(self) -> tuple[ImageBlock | DocumentBlock, ...]:
        documents = [DocumentBlock(it.name, it.base64, it.media_type) for it in self.documents]
        return *self.image_blocks, *documents


class Question(_Part):
    prompt: str
    options: tuple[str, ...] = ()


class RecordedCall(_WithImages):
    tool: str
    input: dict[str, Any] = {}
    approval: bool = False
    cut_off: bool = False  # A fork or a rewind closed it, perhaps before it was judged.
    questions: tuple[Question, ...] = ()
    status: ToolStatus = "completed"
    result: str


class UserStep(_WithFiles):
    user: str


class SignalStep(_Part):
    signal: str
    data: Any = None


class ModelStep(_Part):
    model: str
    calls: tuple[RecordedCall, ...] = ()

    @property
    def message(self) -> Message:
        calls = [ToolCall(call.tool, dump_json(call.input)) for call in self.calls]
        return Message.assistant(*filter(None, [self.model]), *calls)


class SteerStep(_WithFiles):
    steer: str
    mode: Literal["steer", "follow_up"] = "steer"


class TaskStep(_Part):
    task: str
    id: str
    status: BackgroundStatus = "completed"
    result: str


class EndStep(_Part):
    end: Literal["aborted", "max_turns", "error"]
    error: str = ""


def _kind(step: object) -> str | None:
    kinds = ("user", "signal", "model", "steer", "task", "end")
    return next((kind for kind in kinds if isinstance(step, dict) and kind in step), None)


Step = Annotated[
    Annotated[UserStep, Tag("user")]
    | Annotated[SignalStep, Tag("signal")]
    | Annotated[ModelStep, Tag("model")]
    | Annotated[SteerStep, Tag("steer")]
    | Annotated[TaskStep, Tag("task")]
    | Annotated[EndStep, Tag("end")],
    Discriminator(
        _kind,
        custom_error_type="step",
        custom_error_message="a step has one of the keys user, signal, model, steer, task and end",
    ),
]


class Recording(_Part):
    steps: tuple[Step, ...]
    live: bool = False
    ignore: tuple[str, ...] = ()

    def step(self, index: int) -> Step | None:
        return self.steps[index] if index < len(self.steps) else None

    def has_results_for(self, index: int, message: Message) -> bool:
        """Whether `message` makes just the calls of step `index`."""

        def compared(tool: str, input: dict[str, Any]) -> list[object]:
            return [
                tool,
                {name: value for name, value in input.items() if f"input.{name}" not in self.ignore},
            ]

        return isinstance(step := self.step(index), ModelStep) and same_json(
            [compared(call.tool, call.input) for call in step.calls],
            [compared(call.name, call.input) for call in message.tool_calls],
        )


@functools.lru_cache(maxsize=16)
def parse_recording(text: str) -> Recording:
    """Raise `RefusedError` with the first mistake, its steps and calls counted from 1."""
    try:
        return Recording.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        place = " ".join(str(part + 1 if isinstance(part, int) else part) for part in first["loc"])
        place = place.replace("steps ", "step ", 1).replace("model calls ", "call ", 1)
        raise RefusedError("invalid", f"the recording is unusable: {place}: {first['msg']}") from None
