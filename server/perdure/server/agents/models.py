"""The models that the config names, each with the codec that fits it."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from perdure.kernel import ModelProvider, ToolCallCodec, json_codec, native_codec, react_codec
from perdure.providers import CodecName, Provider, make_provider, with_fallback
from perdure.server.agents.resources import Resources
from perdure.server.config import Config, ModelConfig, did_you_mean

_CODECS: dict[CodecName, Callable[[], ToolCallCodec]] = {
    "native": native_codec,
    "json": json_codec,
    "react": react_codec,
}


@dataclass(frozen=True, slots=True)
class Model:
    provider: Provider
    codec_name: CodecName

    def codec(self) -> ToolCallCodec:
        return _CODECS[self.codec_name]()


class Models:
    """`choices` holds what a client may pick, and `of_agent` each agent's own model."""

    def __init__(self, config: Config, resources: Resources, scripted: ModelProvider | None = None) -> None:
        # In a test, this takes the place of every model.
        self.scripted = Model(cast(Provider, scripted), "native") if scripted else None
        self._config = config
        self._resources = resources
        self._prefixes: set[str] = set()
        self.choices = {name: self._make(table, "models", name) for name, table in config.models.items()}
        self.of_agent: dict[str, Model] = {}
        for name, agent in config.agents.items():
            if not agent.agent:
                self.of_agent[name] = self._make(self._settings_of(agent), "agents", name)
                self.choices.setdefault(agent.model, self.of_agent[name])
        for prefix in config.providers.keys() - self._prefixes:
            try:
                make_provider(f"{prefix}:any")
            except ValueError:
                problem = f"there is no such provider.{did_you_mean(prefix, self._prefixes)}"
                raise config.mistake("providers", prefix, problem=problem) from None

    def _settings_of(self, table: ModelConfig) -> ModelConfig:
        """An agent's model keys, laid over those of the `[models.NAME]` table that it names, if it does."""
        given = {key: getattr(table, key) for key in table.model_fields_set & ModelConfig.model_fields.keys()}
        given.pop("model", None)
        return self._named(table.model).model_copy(update=given)

    def _named(self, name: str) -> ModelConfig:
        return self._config.models.get(name) or ModelConfig(model=name)

    def _make(self, settings: ModelConfig, *table: str, path: tuple[str, ...] = ()) -> Model:
        if self.scripted:
            return self.scripted
        key = (*table, "fallback" if path else "model")
        try:
            provider = self._provider(settings)
        except ValueError as error:
            raise self._config.mistake(
                *key, problem=self._misspelling(settings.model) or str(error)
            ) from None
        codec = settings.codec or provider.codec
        if settings.tool_choice not in (None, "auto") and codec != "native":
            problem = f'tool_choice has no effect with the {codec} codec. Set codec = "native"'
            raise self._config.mistake(*key, problem=problem)
        if not (name := settings.fallback):
            return Model(provider, codec)
        if name in path:
            raise self._config.mistake(
                *key, problem=f"the fallbacks go in a circle: {', '.join((*path, name))}"
            )
        fallback = self._make(self._named(name), *table, path=(*path, name))
        # Both get the same request, and any model can take a text codec.
        shared_codec = settings.codec or (fallback.codec_name if codec == "native" else codec)
        return Model(with_fallback(provider, fallback.provider), shared_codec)

    def _misspelling(self, name: str) -> str:
        hint = "" if ":" in name else did_you_mean(name, self._config.models.keys() - {name})
        return hint and f"there is no model {name!r}.{hint}"

    def _provider(self, settings: ModelConfig) -> Provider:
        prefix = settings.model.partition(":")[0].strip()
        self._prefixes.add(prefix)
        limit = table.max_concurrent if (table := self._config.providers.get(prefix)) else None
        slots = self._resources.get((prefix, limit), lambda: asyncio.Semaphore(limit)) if limit else None
        arguments = settings.model_dump(exclude={"codec", "fallback"})
        arguments["api_key"] = settings.api_key and settings.api_key.get_secret_value()
        arguments["headers"] = {name: secret.get_secret_value() for name, secret in settings.headers.items()}
        # A provider reads its key and address from the environment when it is made.
        environment = None if prefix == "local" else frozenset(os.environ.items())
        return self._resources.get(
            (repr(arguments), limit, environment),
            lambda: make_provider(**arguments, max_concurrent=slots),
        )
