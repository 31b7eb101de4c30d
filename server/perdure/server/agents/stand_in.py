"""What runs a session in place of an agent that cannot: it has no tools, and ends the run with the reason.

So the ordinary loop still commits what has happened, takes a cancel, and tells viewers and a parent.
"""

import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from perdure.kernel import Agent, Middleware
from perdure.kernel.errors import AgentError
from perdure.kernel.model import ModelRequest, ModelResponse


class UnusableAgent(AgentError):
    """The kind of the `error` event that ends such a run."""


def stand_in(problem: str, middleware: Sequence[Middleware]) -> Agent[Any]:
    return Agent(_FailingModel(problem), middleware=middleware, compactor=None, max_turns=sys.maxsize)


@dataclass(frozen=True)
class _FailingModel:
    problem: str
    id: str = "unusable"

    async def prepare(self) -> NoReturn:
        """This comes before anything of a turn's model call is logged."""
        raise UnusableAgent(self.problem)

    def stream(self, request: ModelRequest) -> AsyncIterator[ModelResponse]:
        raise UnusableAgent(self.problem)
