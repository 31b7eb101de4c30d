"""What all our providers share: settings, keys, the concurrency limit and the rules for a stream."""

import asyncio
import base64
import contextlib
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, ClassVar, Literal, Protocol, TypeAlias
from urllib.parse import unquote_to_bytes

from perdure.kernel.errors import ProviderError
from perdure.kernel.events import Delta
from perdure.kernel.messages import ContentBlock, Message, ToolCall
from perdure.kernel.model import ModelRequest, ModelResponse
from perdure.kernel.strategies import ModelProvider
from perdure.providers.conversation import wire_name
from perdure.providers.failures import Endpoint
from perdure.providers.prices import Listing, find_listing

Json: TypeAlias = dict[str, Any]
CodecName: TypeAlias = Literal["native", "json", "react"]

_CONNECT_TIMEOUT_S = 10.0
_LOOK_UP_TIMEOUT_S = 10.0
_EVENTS_PER_REPLY_MAX = 1_000_000
_URL_LOGIN = re.compile(r"(?<=//)([^/]*)@")
# The SDKs would look for other credentials if they were given none. This one is never sent.
NO_KEY = "no-key"


class Provider(ModelProvider, Protocol):
    """A `ModelProvider` that knows which codec suits it, and has connections to close."""

    @property
    def codec(self) -> CodecName: ...

    @property
    def context_window(self) -> int | None:
        """In tokens, if known. `prepare` may learn it."""

    async def prepare(self) -> None:
        """Get ready for a call; cheap once it has been done.

        It raises `ProviderError` for a missing key or local model, but not for a server that is down.
        """

    async def aclose(self) -> None:
        """Close connections, and stop any server that was started."""


@dataclass(frozen=True, slots=True)
class Settings:
    """The arguments of `make_provider`, with the model's name split at its first colon."""

    prefix: str
    model: str
    base_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    context_window: int | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    thinking_tokens: int | None = None
    reasoning_effort: str | None = None
    idle_timeout_s: float | None = None
    slots: asyncio.Semaphore | None = None


@dataclass(frozen=True, slots=True)
class Window:
    """The context window that a server reports, if it does. A `guess` stands until it is asked again."""

    tokens: int | None = None
    guess: int | None = None


class ReplyReader(Protocol):
    """Puts one reply together from the events of its stream."""

    def feed(self, event: Json) -> Iterator[Delta]:
        """Take the next event and yield its deltas. Raise `ReportedError` if it reports a failure."""

    def response(self) -> ModelResponse | None:
        """The whole reply, or `None` if its end has not come."""


class ReportedError(Exception):
    """An event inside a stream said that the call failed. `body` is the error as the server gave it."""

    def __init__(self, body: object) -> None:
        self.body = body


class SdkProvider(ABC):
    """A provider that streams through an official SDK, which is imported when first needed.

    Requests and events pass through the SDK as plain dicts: its typed layer would walk the whole
    conversation for each call, and build a model object for each chunk. Its aiohttp transport takes a
    quarter less time for a chunk than the default one.
    """

    codec: CodecName = "native"
    path: ClassVar[str]
    models_path: ClassVar[str]
    default_base_url: ClassVar[str]
    key_variable: ClassVar[str]
    base_url_variable: ClassVar[str] = ""
    vendor: ClassVar[str] = ""
    """Whose prices apply. A server of the user's own has no vendor, and needs no key."""
    default_idle_timeout_s: ClassVar[float] = 300.0  # A reasoning model may think for minutes in silence.
    unreachable_remedy: ClassVar[str] = "Check base_url, and that the server is running."
    unknown_model_remedy: ClassVar[str] = "Check the model's name and base_url."

    def __init__(self, settings: Settings) -> None:
        self.id = f"{settings.prefix}:{settings.model}" if settings.model else settings.prefix
        self.model_name = settings.model
        self.context_window = settings.context_window
        self._settings = settings
        base_url = settings.base_url or os.environ.get(self.base_url_variable) or self.default_base_url
        self._login = _basic_login(base_url)
        self.endpoint = Endpoint(
            model_id=self.id,
            base_url=_URL_LOGIN.sub("", base_url).strip().rstrip("/"),
            key=(settings.api_key or os.environ.get(self.key_variable, "")).strip(),
            key_source="api_key" if settings.api_key else self.key_variable,
            unreachable_remedy=self.unreachable_remedy,
            unknown_model_remedy=self.unknown_model_remedy.format(model=settings.model),
        )
        self._idle_timeout_s = settings.idle_timeout_s or self.default_idle_timeout_s
        self._sdk: Any = None
        self._client: Any = None
        self._holder: AsyncGenerator[None, None] | None = None
        self._listing: Listing | None = None
        self._knows_window = False
        self._opening = asyncio.Lock()

    @abstractmethod
    def _connect(self) -> tuple[ModuleType, Any]:
        """Import the SDK and make its client. Runs in a thread."""

    @abstractmethod
    def _body(self, request: ModelRequest) -> Json:
        """The request in the API's terms. Fields that are `None` are left out."""

    @abstractmethod
    def _reader(self) -> ReplyReader: ...

    async def _learn_window(self) -> Window:
        return Window()

    async def prepare(self) -> None:
        await self._open()
        # A server that is down for a moment should fail the call, which is retried, and not the turn.
        with contextlib.suppress(ProviderError):
            await self._settle_window()

    async def aclose(self) -> None:
        holder, self._holder = self._holder, None
        if holder is not None:
            await holder.aclose()

    async def stream(self, request: ModelRequest) -> AsyncIterator[Delta | ModelResponse]:
        await self._open()
        await self._settle_window()
        body = {name: value for name, value in self._body(self._filled(request)).items() if value is not None}
        reader = self._reader()
        async with self._settings.slots or contextlib.nullcontext():
            try:
                async with contextlib.aclosing(self._events(body)) as events:
                    async for event in events:
                        for delta in reader.feed(event):
                            yield delta
                response = reader.response()
            except Exception as error:
                raise self._explain(error) from None  # The SDK's error may quote the key.
        if response is None:
            raise self.endpoint.broken("ended its stream before the reply was complete")
        yield self._finished(response, request)

    async def list_models(self) -> list[str] | None:
        """The server's models, or `None` if it gives no list. This is free, and takes a call's key."""
        await self._open()
        try:
            async with asyncio.timeout(_LOOK_UP_TIMEOUT_S):
                options = {"headers": self._headers()}
                page = await self._client.get(self.models_path, cast_to=object, options=options)
        except TimeoutError:
            silence = f"did not answer in {_LOOK_UP_TIMEOUT_S:g} s"
            raise self.endpoint.broken(silence, self.unreachable_remedy) from None
        except Exception as error:
            if getattr(error, "status_code", 0) in (403, 404, 405):  # A key may be good for calls alone.
                return None
            raise self._explain(error) from None
        if not (isinstance(page, dict) and isinstance(entries := page.get("data"), list)):
            return None
        return [str(entry.get("id")) for entry in entries if isinstance(entry, dict)]

    @property
    def base_url(self) -> str:
        return self.endpoint.base_url

    @property
    def _is_default_endpoint(self) -> bool:
        return self.endpoint.base_url.removesuffix("/v1") == self.default_base_url.removesuffix("/v1")

    async def _open(self) -> None:
        async with self._opening:
            if self._client is None:
                self.endpoint.check_key(is_required=bool(self.vendor) and self._is_default_endpoint)
                self._holder = self._hold(await asyncio.to_thread(self._load))
                await anext(self._holder)

    async def _hold(self, client: Any) -> AsyncGenerator[None, None]:
        """A client belongs to one event loop, and `asyncio.run` closes open generators as it ends."""
        self._client = client
        try:
            yield
        finally:
            self._client, self._knows_window = None, False
            await client.close()

    async def _settle_window(self) -> None:
        if self._knows_window:
            return
        window = await self._learn_window()
        # A setting may lower the window that a server reports. It cannot raise it.
        known = [tokens for tokens in (window.tokens, self._settings.context_window) if tokens]
        listed = self._listing.context_window if self._listing else None
        self.context_window = min(known, default=window.guess or listed)
        self._knows_window = bool(window.tokens) or not window.guess

    def _load(self) -> Any:
        if self.vendor:
            self._listing = find_listing(self.model_name, self.vendor, self.endpoint.base_url)
        self._sdk, client = self._connect()
        client.timeout = self._sdk.Timeout(None, connect=_CONNECT_TIMEOUT_S)
        return client

    def _headers(self) -> Json:
        """Both SDKs send the key as a bearer token. A login in the URL takes its place."""
        bearer = self.endpoint.key and f"Bearer {self.endpoint.key}"
        return {"Authorization": self._login or bearer or self._sdk.omit}

    def _filled(self, request: ModelRequest) -> ModelRequest:
        return replace(
            request,
            max_output_tokens=request.max_output_tokens or self._settings.max_output_tokens,
            temperature=self._settings.temperature if request.temperature is None else request.temperature,
        )

    async def _events(self, body: Json) -> AsyncGenerator[Json, None]:
        # A timeout on the socket would not do: keep-alive comments would put it off for ever.
        async with asyncio.timeout(self._idle_timeout_s):
            stream = await self._client.post(
                self.path,
                body=body,
                cast_to=object,
                options={"headers": self._headers()},
                stream=True,
                stream_cls=self._sdk.AsyncStream[object],
            )
        async with stream:
            for _ in range(_EVENTS_PER_REPLY_MAX):
                async with asyncio.timeout(self._idle_timeout_s):
                    event = await anext(stream, None)
                if event is None:
                    return
                yield event
        raise self.endpoint.broken("sent a reply that does not end")

    async def _look_up(
        self, path: str, body: Json | None = None, timeout_s: float = _LOOK_UP_TIMEOUT_S
    ) -> Json:
        """Ask for a JSON page beside `/v1`. It is empty if the server has no such page for us."""
        url = self.endpoint.base_url.removesuffix("/v1") + path
        arguments: Json = {"cast_to": object, "options": {"headers": self._headers()}}
        try:
            async with asyncio.timeout(timeout_s):
                if body is None:
                    page = await self._client.get(url, **arguments)
                else:
                    page = await self._client.post(url, body=body, **arguments)
        except TimeoutError:
            raise self.endpoint.broken(f"did not answer {path} within {timeout_s:g} s") from None
        except Exception as error:
            if 400 <= getattr(error, "status_code", 0) < 500 or isinstance(error, ValueError):
                return {}
            raise self._explain(error) from None
        return page if isinstance(page, dict) else {}

    def _explain(self, error: Exception) -> ProviderError:
        endpoint, sdk = self.endpoint, self._sdk
        if isinstance(error, ProviderError):
            return error
        if isinstance(error, TimeoutError):
            silence = f"sent nothing for {self._idle_timeout_s:g} s"
            return endpoint.broken(silence, "If it is only slow, raise idle_timeout_s.")
        if isinstance(error, sdk.APIConnectionError):
            # It may come back with another window.
            self._knows_window = False
            return endpoint.unreachable(error)
        if isinstance(error, sdk.APIStatusError) and error.status_code != 200:
            return endpoint.refused(error.body, error.status_code, error.response.headers)
        if isinstance(error, ReportedError | sdk.APIError):
            return endpoint.refused(error.body)
        return endpoint.broken(f"sent a stream that cannot be read ({type(error).__name__}: {error})")

    def _finished(self, response: ModelResponse, request: ModelRequest) -> ModelResponse:
        content = response.message.content
        finish_reason = response.finish_reason
        if response.message.tool_calls:
            content = _with_real_calls(response, request)
            finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        usage = self._listing.priced(response.usage) if self._listing else response.usage
        return ModelResponse(Message("assistant", content), usage, finish_reason, self.id, response.id)


def _basic_login(url: str) -> str:
    if not (found := _URL_LOGIN.search(url)):
        return ""
    user, _, password = found[1].partition(":")
    return f"Basic {base64.b64encode(unquote_to_bytes(f'{user}:{password}')).decode()}"


def _with_real_calls(response: ModelResponse, request: ModelRequest) -> tuple[ContentBlock, ...]:
    real_names = {wire_name(tool.name): tool.name for tool in request.tools}
    # A call without arguments is whole, unless the reply was cut off before they began.
    no_arguments = "" if response.finish_reason in ("length", "refusal") else "{}"
    return tuple(
        replace(block, name=real_names.get(block.name, block.name), arguments=block.arguments or no_arguments)
        if isinstance(block, ToolCall)
        else block
        for block in response.message.content
    )
