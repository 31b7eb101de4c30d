"""What an application brings to a daemon that runs inside it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from perdure.kernel import Agent, ModelProvider

GIVEN_IN_CODE = "application:agent"
"""Stands as the `agent` key in the table of each of an application's own agents."""


@dataclass(frozen=True)
class Application:
    """Its modules and objects stay its own: the daemon neither imports them afresh nor closes them."""

    agents: Mapping[str, Agent[Any]]
    model: ModelProvider | None = None  # In a test, this takes the place of every model.
