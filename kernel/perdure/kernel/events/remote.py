"""Events of calls that run elsewhere: on a worker, or in a frontend."""

from dataclasses import field
from typing import ClassVar, Literal, TypeAlias

from perdure.kernel.events.base import CommandEvent, Event, WithArguments
from perdure.kernel.events.tools import ToolStatus
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import ImageBlock
from perdure.kernel.types.remote import RemoteToolSpec

OfferOutcome: TypeAlias = Literal["returned", "released", "lost", "expired", "withdrawn"]


@frozen
class ClientToolsDeclared(CommandEvent):
    """A frontend's tools, which replace the last set from the session's next turn."""

    type: ClassVar[Literal["client_tools_declared"]] = "client_tools_declared"
    tools: tuple[RemoteToolSpec, ...] = ()


@frozen
class CallOffered(Event, WithArguments):
    """An allowed call has parked until a worker of `pool`, or with none a frontend, claims it.

    `arguments` are the very ones that were judged, and `digest` is that of the tool's spec. It may wait
    until `deadline` for a claim, and then run for `timeout_s`.
    """

    type: ClassVar[Literal["call_offered"]] = "call_offered"
    id: str
    call_id: str
    tool: str
    arguments: str
    pool: str = ""
    digest: str = field(default="", repr=False)
    retry_safe: bool = False
    timeout_s: float = 0.0
    deadline: float | None = None
    idempotency_key: str = field(default="", repr=False)
    traceparent: str = field(default="", repr=False)


@frozen
class CallClaimed(CommandEvent):
    """An executor is about to run offer `id`. As `tool_call_start` is, this is committed first.

    Its result must quote `claim`. `executor` is the id under which it sends heartbeats, if it does.
    """

    type: ClassVar[Literal["call_claimed"]] = "call_claimed"
    id: str
    call_id: str
    claim: str = field(default="", repr=False)
    executor: str = ""
    retry_safe: bool = False


@frozen
class OfferClosed(CommandEvent):
    """Offer `id` is over. If it was `returned`, the rest is the result, before middleware has seen it.

    A call that is `released` has not run, and is judged and offered again. One that is `lost` was claimed by
    an executor that has vanished. A `late` result takes the place of an earlier unknown outcome.
    """

    type: ClassVar[Literal["offer_closed"]] = "offer_closed"
    id: str
    call_id: str
    outcome: OfferOutcome
    content: str = ""
    status: ToolStatus = "completed"
    images: tuple[ImageBlock, ...] = ()
    late: bool = False
