"""What all our providers share: the life of an SDK's client, and a call's way through it."""

import asyncio
import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, ClassVar, Protocol
from weakref import WeakValueDictionary

from perdure import kernel
from perdure.providers.address import address_of
from perdure.providers.conversation import with_real_calls
from perdure.providers.credentials import check_access, request_headers, secrets_in
from perdure.providers.failures import Endpoint
from perdure.providers.history import encode_body
from perdure.providers.prices import Listing, find_listing
from perdure.providers.replies import Json, ReplyReader, ReportedError, patience_s
from perdure.providers.settings import Settings, merged
from perdure.providers.sse import EventStream, transport_errors
from perdure.providers.vendors import CodecName, Vendor, quirks_of

_CONNECT_TIMEOUT_S = 10.0
_LOOK_UP_TIMEOUT_S = 10.0
_BETA_HEADER = "anthropic-beta"


class Provider(kernel.ModelProvider, Protocol):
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
class Window:
    """The context window that a server reports, if it does. A `guess` stands until it is asked again."""

    tokens: int | None = None
    guess: int | None = None


@dataclass(frozen=True, slots=True)
class Exchange:
    """One request in its API's terms, and the reader of its reply. Fields that are `None` are left out."""

    url: str
    body: Json
    reader: ReplyReader
    betas: tuple[str, ...] = ()


class SdkProvider(ABC):
    """A provider that streams through an official SDK, which is imported when first needed.

    The SDK is given bytes, and its reply is read as bytes: its typed layer would walk the whole
    conversation for each call, and build a model object for each chunk.
    """

    models_path: ClassVar[str]

    def __init__(self, settings: Settings, vendor: Vendor) -> None:
        self.id = f"{settings.prefix}:{settings.model}" if settings.model else settings.prefix
        self.model_name = settings.model
        self.codec = vendor.codec
        self.tool_choice = settings.tool_choice
        self.context_window = settings.context_window
        self._settings = settings
        self._vendor = vendor
        self._address = address_of(vendor, settings.base_url)
        self._quirks = quirks_of(settings.prefix, self._address.host, settings.model)
        if settings.takes_pdfs is not None:
            self._quirks = replace(self._quirks, takes_pdfs=settings.takes_pdfs)
        self.endpoint = Endpoint(
            model_id=self.id,
            base_url=self._address.base_url,
            key=(settings.api_key or os.environ.get(vendor.key_variable, "")).strip(),
            key_source="api_key" if settings.api_key else vendor.key_variable,
            unreachable_remedy=vendor.unreachable_remedy,
            unknown_model_remedy=vendor.unknown_model_remedy.format(model=settings.model),
            other_secrets=secrets_in(self._address, settings),
        )
        self._idle_timeout_s = settings.idle_timeout_s or vendor.idle_timeout_s
        self._sdk: Any = None
        self._client: Any = None
        self._holder: AsyncGenerator[None, None] | None = None
        self._listing: Listing | None = None
        self._knows_window = False
        self._semaphores: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    @abstractmethod
    def _connect(self) -> tuple[ModuleType, Any]:
        """Import the SDK and make its client. Runs in a thread."""

    @abstractmethod
    def _exchange(self, request: kernel.ModelRequest) -> Exchange: ...

    def _changes_api_after(self, exchange: Exchange, error: kernel.ProviderError) -> bool:
        """Turn to another API of the same server, if this refusal asks for one."""
        return False

    async def _learn_window(self) -> Window:
        return Window()

    async def prepare(self) -> None:
        await self._open()
        # A server that is down for a moment should fail the call, which is retried, and not the turn.
        with contextlib.suppress(kernel.ProviderError):
            await self._settle_window()

    async def aclose(self) -> None:
        holder, self._holder = self._holder, None
        if holder is not None:
            await holder.aclose()

    async def stream(
        self, request: kernel.ModelRequest
    ) -> AsyncIterator[kernel.Delta | kernel.ModelResponse]:
        await self._open()
        await self._settle_window()
        if isinstance(slots := self._settings.slots, int):
            slots = self._semaphore("calls", slots)
        async with slots or contextlib.nullcontext():
            reader, http = await self._send(self._filled(request))
            try:
                async with contextlib.aclosing(EventStream(http)) as stream:
                    while events := await stream.read(patience_s(reader, self._idle_timeout_s)):
                        for event in events:
                            for delta in reader.feed(event):
                                yield delta
                response = reader.response()
            except Exception as error:
                raise self._explain(error, reader) from None  # The SDK's error may quote the key.
        if response is None:
            raise self.endpoint.broken("ended its stream before the reply was complete")
        yield self._finished(response, request)

    async def list_models(self) -> list[str] | None:
        """The server's models, or `None` if it gives no list. This is free, and takes a call's key."""
        await self._open()
        try:
            async with asyncio.timeout(_LOOK_UP_TIMEOUT_S):
                url = self._address.of(self.models_path, beside_v1=self.models_path.startswith("/v1"))
                page = await self._client.get(url, cast_to=object, options=self._options())
        except TimeoutError:
            silence = f"did not answer in {_LOOK_UP_TIMEOUT_S:g} s"
            raise self.endpoint.broken(silence, self._vendor.unreachable_remedy) from None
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

    def _semaphore(self, name: str, size: int = 1) -> asyncio.Semaphore:
        """One for each event loop, since a program may call `asyncio.run` many times with one provider."""
        return self._semaphores.setdefault((name, asyncio.get_running_loop()), asyncio.Semaphore(size))

    async def _open(self) -> None:
        if self._client is not None:
            return
        async with self._semaphore("opening"):
            if self._client is None:
                check_access(self.endpoint, self._address, self._settings, self._vendor)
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
        if self._vendor.price_list:
            self._listing = find_listing(self.model_name, self._vendor.price_list, self.base_url)
        self._sdk, client = self._connect()
        client.timeout = self._sdk.Timeout(None, connect=_CONNECT_TIMEOUT_S)
        return client

    def _options(self, betas: tuple[str, ...] = ()) -> Json:
        headers = request_headers(self.endpoint.key, self._address, self._settings, self._vendor)
        if betas:
            headers[_BETA_HEADER] = ",".join(filter(None, [headers.get(_BETA_HEADER), *betas]))
        return {"headers": {"Authorization": self._sdk.omit} | headers}

    def _filled(self, request: kernel.ModelRequest) -> kernel.ModelRequest:
        return replace(
            request,
            max_output_tokens=request.max_output_tokens or self._settings.max_output_tokens,
            temperature=self._settings.temperature if request.temperature is None else request.temperature,
        )

    async def _send(self, request: kernel.ModelRequest) -> tuple[ReplyReader, Any]:
        """Send the request, and return its reader and the HTTP response, whose body is yet to come."""
        exchange = self._exchange(request)
        body = {name: value for name, value in exchange.body.items() if value is not None}
        try:
            async with asyncio.timeout(patience_s(exchange.reader, self._idle_timeout_s)):
                stream = await self._client.post(
                    exchange.url,
                    content=encode_body(merged(body, self._settings.extra_body)),
                    cast_to=object,
                    options=self._options(exchange.betas),
                    stream=True,
                    stream_cls=self._sdk.AsyncStream[object],
                )
        except Exception as error:
            failure = self._explain(error, exchange.reader)
        else:
            return exchange.reader, stream.response
        if isinstance(failure, kernel.ProviderError) and self._changes_api_after(exchange, failure):
            return await self._send(request)
        raise failure

    async def _look_up(
        self, path: str, body: Json | None = None, timeout_s: float = _LOOK_UP_TIMEOUT_S
    ) -> Json:
        """Ask for a JSON page beside `/v1`. It is empty if the server has no such page for us."""
        url = self._address.of(path, beside_v1=True)
        arguments: Json = {"cast_to": object, "options": self._options()}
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

    def _explain(self, error: Exception, reader: ReplyReader | None = None) -> kernel.AgentError:
        endpoint, sdk = self.endpoint, self._sdk
        if isinstance(error, kernel.AgentError):
            return error
        if isinstance(error, TimeoutError):
            waited_s = patience_s(reader, self._idle_timeout_s) if reader else self._idle_timeout_s
            return endpoint.broken(
                f"sent nothing for {waited_s:g} s", "If it is only slow, raise idle_timeout_s."
            )
        if isinstance(error, (sdk.APIConnectionError, *transport_errors())):
            # It may come back with another window.
            self._knows_window = False
            return endpoint.unreachable(error)
        if isinstance(error, sdk.APIStatusError):
            return endpoint.refused(error.body, error.status_code, error.response.headers)
        if isinstance(error, ReportedError):
            return endpoint.refused(error.body)
        return endpoint.broken(f"sent a stream that cannot be read ({type(error).__name__}: {error})")

    def _finished(self, response: kernel.ModelResponse, request: kernel.ModelRequest) -> kernel.ModelResponse:
        content = response.message.content
        finish_reason = response.finish_reason
        if response.message.tool_calls:
            content = with_real_calls(response, request, self.id)
            finish_reason = "tool_calls" if finish_reason == "stop" else finish_reason
        usage = self._listing.priced(response.usage) if self._listing else response.usage
        warning = response.warning and self.endpoint.line(response.warning)
        return kernel.ModelResponse(
            kernel.Message("assistant", content), usage, finish_reason, self.id, response.id, warning
        )
