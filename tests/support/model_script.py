"""What a scripted model says and what it was asked, in terms that belong to no wire API."""

import asyncio
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

WAIT_TIMEOUT_S = 30.0


@dataclass
class Call:
    """A tool call. `input` is a dict, or text to send as it is. The id is made up unless given."""

    name: str
    input: dict | str = field(default_factory=dict)
    id: str | None = None

    @property
    def arguments(self):
        return self.input if isinstance(self.input, str) else json.dumps(self.input)


@dataclass
class Thinking:
    """A block of reasoning. With `signature=None` it is left unfinished; with no text it is redacted."""

    text: str
    signature: str | None = "signed"


@dataclass
class Pause:
    """Send nothing for a while."""

    duration_s: float


class Hold:
    """Stop in mid-stream until the test calls `release()`. Once released it holds nobody."""

    def __init__(self):
        self.arrivals = 0
        self.released = threading.Event()

    def release(self):
        self.released.set()

    def wait_until_reached(self, times=1, timeout_s=WAIT_TIMEOUT_S):
        wait_for(lambda: self.arrivals >= times, "a stream to reach the hold", timeout_s)

    async def reached(self, times=1, timeout_s=WAIT_TIMEOUT_S):
        await asyncio.to_thread(self.wait_until_reached, times, timeout_s)


class Silence(Hold):
    """Keep the connection open and never send anything more."""


@dataclass
class Close:
    """End the stream here with no final event: cleanly, or with `abort` by dropping the connection."""

    abort: bool = False


@dataclass
class StreamError:
    """Report an error inside the HTTP 200 stream, and end it."""

    status: int = 529
    message: str = "Overloaded"


@dataclass
class Raw:
    """One event of the wire API as a dict, or bytes to put in the stream as they are."""

    chunk: dict | bytes


@dataclass
class HttpError:
    """Refuse the request. The body has the wire API's own shape unless `body` is given."""

    status: int = 500
    message: str = "Scripted failure"
    code: str | None = None
    retry_after_s: float | None = None
    body: dict | str | None = None
    headers: dict = field(default_factory=dict)


@dataclass
class Overflow:
    """Refuse the request as too long for the context window, in the wire API's own words."""


class Reply:
    """One streamed reply. Each step is a `str` (one text delta) or one of the classes above.

    `finish` is "stop", "tool_calls", "length", "refusal" or a vendor's own word, and follows from the
    steps by default.
    `input_tokens` includes the cached ones; by default tokens are counted at four characters each.
    """

    def __init__(
        self,
        *steps,
        finish=None,
        pace_s=0.0,
        input_tokens=None,
        output_tokens=None,
        cache_read_tokens=0,
        cache_write_tokens=0,
    ):
        self.steps = steps
        self.finish = finish or ("tool_calls" if any(isinstance(step, Call) for step in steps) else "stop")
        self.pace_s = pace_s
        self.input_tokens = input_tokens
        self.output_tokens = output_tokens
        self.cache_read_tokens = cache_read_tokens
        self.cache_write_tokens = cache_write_tokens


@dataclass
class SeenResult:
    """A tool result that the model was sent. Only the Anthropic API carries `is_error`."""

    call_id: str
    content: str
    is_error: bool = False


@dataclass
class SeenMessage:
    """A message that the model was sent. `role` is "user", "assistant" or "tool"."""

    role: str
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    result: SeenResult | None = None
    thinking: list[Thinking] = field(default_factory=list)
    images: int = 0
    pdfs: list[bytes] = field(default_factory=list)


@dataclass
class SeenRequest:
    """A request that reached the server. `api` is "chat", "anthropic" or "responses".

    `rejected` says why a real API would have refused it, and `disconnected` that the client hung
    up before the reply ended.
    """

    api: str
    body: dict[str, Any] = field(repr=False)
    raw: bytes = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    target: str = ""  # The path and the query.
    system: str = ""
    messages: list[SeenMessage] = field(default_factory=list)
    tool_names: list[str] = field(default_factory=list)
    rejected: str = ""
    disconnected: bool = False

    @property
    def model(self):
        return self.body.get("model", "")

    @property
    def user_texts(self):
        return [message.text for message in self.messages if message.role == "user"]

    @property
    def last_user_text(self):
        return (self.user_texts or [""])[-1]

    @property
    def tool_results(self):
        return [message.result for message in self.messages if message.result]

    @property
    def pdfs(self):
        return [pdf for message in self.messages for pdf in message.pdfs]

    @property
    def turn(self):
        """How many replies the conversation already holds."""
        return sum(message.role == "assistant" for message in self.messages)


def by_turn(*replies):
    """A script that picks its reply by how far the conversation has come; the last one repeats.

    It holds no state, so it suits many sessions at once and requests repeated after a crash.
    """
    return lambda request: replies[min(request.turn, len(replies) - 1)]


def wait_for(condition: Callable[[], object], what: str, timeout_s: float = WAIT_TIMEOUT_S):
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:g} s for {what}")
        time.sleep(0.005)
