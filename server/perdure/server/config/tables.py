"""The file as a whole, and its tables for the daemon itself."""

import base64
import contextlib
from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic

from perdure.machine import SetupError
from perdure.server.config import values
from perdure.server.config.agent_tables import AgentConfig, ModelConfig, ProviderConfig
from perdure.server.config.auth_table import ISSUERS_MAX, AuthConfig, AuthName
from perdure.server.config.budget_table import BUDGETS_MAX, BudgetConfig
from perdure.server.config.mistakes import mistake
from perdure.server.config.schedule_table import SCHEDULES_MAX, ScheduleConfig, ScheduleName

_AnyCase = pydantic.BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


def _signing_key(secret: pydantic.SecretStr) -> pydantic.SecretStr:
    with contextlib.suppress(ValueError):
        if base64.b64decode(secret.get_secret_value().removeprefix("whsec_") + "=="):
            return secret
    raise ValueError("must be base64, such as what `openssl rand -base64 32` prints")


class ServerConfig(values.Table):
    """`[server]`."""

    listen: values.Address = "127.0.0.1:7437"
    web: values.AddressOrOff = "127.0.0.1:7438"
    public_url: values.Url | None = None
    database: values.Secret | None = None
    listen_database: values.Secret | None = None
    data_dir: values.AnyPath | None = None
    advertise: values.Address | None = None
    metrics: values.Address | None = None
    tls_cert: values.File | None = None
    tls_key: values.SecretFile | None = None
    tls_client_ca: values.File | None = None
    insecure: bool = False
    notifications: bool = True
    lease_ttl_s: values.Amount = 6.0
    poll_interval_s: values.Amount = 1.0
    heartbeat_s: values.Amount = 15.0
    drain_s: Annotated[float, pydantic.Field(ge=0)] = 25.0
    max_sessions: values.Count = 1000
    retention_days: values.Amount | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = "info"
    log_format: Annotated[Literal["auto", "json", "text"], _AnyCase] = "auto"

    @pydantic.model_validator(mode="after")
    def _tls_is_whole(self) -> Self:
        if (self.tls_cert or self.tls_key or self.tls_client_ca) and not (self.tls_cert and self.tls_key):
            raise ValueError("TLS needs both tls_cert and tls_key")
        return self


class LimitsConfig(values.Table):
    """`[limits]`: the most that a client may send or hold."""

    input_bytes: values.Count = 1_000_000
    image_bytes: values.Count = 10_000_000
    images: Annotated[int, pydantic.Field(ge=0)] = 20
    document_bytes: values.Count = 10_000_000
    documents: Annotated[int, pydantic.Field(ge=0)] = 20
    viewer_bytes: values.Count = 256_000_000
    streams_per_token: values.Count = 2000
    requests_per_s: values.Count = 2000
    bad_credentials_per_s: values.Count = 20


class WebhookConfig(values.Table):
    """`[webhook]`."""

    url: values.Url
    secret: Annotated[values.Secret, pydantic.AfterValidator(_signing_key)]


class Config(values.Table):
    """A whole config file. Its paths are absolute, and its secrets have been read."""

    agents: dict[values.Name, AgentConfig] = pydantic.Field(default_factory=dict)
    models: dict[values.Name, ModelConfig] = pydantic.Field(default_factory=dict)
    providers: dict[values.Name, ProviderConfig] = pydantic.Field(default_factory=dict)
    schedules: dict[ScheduleName, ScheduleConfig] = pydantic.Field(
        default_factory=dict, max_length=SCHEDULES_MAX
    )
    auth: dict[AuthName, AuthConfig] = pydantic.Field(default_factory=dict, max_length=ISSUERS_MAX)
    budgets: dict[values.Name, BudgetConfig] = pydantic.Field(default_factory=dict, max_length=BUDGETS_MAX)
    server: ServerConfig = pydantic.Field(default_factory=ServerConfig)
    limits: LimitsConfig = pydantic.Field(default_factory=LimitsConfig)
    webhook: WebhookConfig | None = None

    _path: Path | None = pydantic.PrivateAttr(None)
    _secret_files: tuple[Path, ...] = pydantic.PrivateAttr(())
    _named_files: tuple[Path, ...] = pydantic.PrivateAttr(())

    def model_post_init(self, context: object, /) -> None:
        if isinstance(context, values.Reading):
            self._path, self._secret_files = context.file, tuple(context.secret_files)
            self._named_files = tuple(context.named_files)

    @property
    def path(self) -> Path | None:
        """The file that this was read from, if any."""
        return self._path

    @property
    def folder(self) -> Path:
        """Where modules are looked up: beside the file, or in the current folder."""
        return self._path.parent if self._path else Path.cwd()

    @property
    def secret_files(self) -> tuple[Path, ...]:
        """The files that hold or may hold secrets: this one, its `.env`, and those that it names."""
        return self._secret_files

    @property
    def named_files(self) -> tuple[Path, ...]:
        """The files that its keys name, such as prompts and schemas."""
        return self._named_files

    def with_server(self, **flags: object) -> Self:
        """A copy in which command-line flags stand in for the keys of the same names under `[server]`."""
        try:
            given = ServerConfig.model_validate(flags, context=values.Reading(Path.cwd()))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            flag = f"--{first['loc'][0]}".replace("_", "-") if first["loc"] else "[server]"
            raise SetupError(f"{flag}: {first['msg'].removeprefix('Value error, ')}.") from None
        server = self.server.model_copy(update={name: getattr(given, name) for name in flags})
        return self.model_copy(update={"server": server})

    def mistake(self, *key: str | int, problem: str) -> SetupError:
        """The error for a `problem` at `key` of this file."""
        return mistake(self.path, key, problem)
