"""What runs a session in place of an agent that cannot: it has no tools, and ends the run with the reason.

So the ordinary loop still commits what has happened, takes a cancel, and tells viewers and a parent.
"""

import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from perdure.kernel import Agent, AgentError, Middleware, ModelRequest, ModelResponse, State


class UnusableAgent(AgentError):
    """The kind of the `error` event that ends such a run."""


def stand_in(problem: str, middleware: Sequence[Middleware]) -> Agent[Any]:
    return Agent(_FailingModel(problem), middleware=middleware, compactor=None, max_turns=sys.maxsize)


def would_spoil_work(state: State, driving: bool) -> bool:
    """Whether a call or a request is open that the stand-in would fail, and so use up an approval."""
    ending = bool(state.run and state.run.ending)
    for id, call in state.calls.items():
        given_up = state.tasks[id].cancelling if id in state.tasks else ending
        if call.result is None and not given_up and not (driving and call.started):
            return True
    return not ending and any(not request.call_id for request in state.requests.values())


@dataclass(frozen=True)
class _FailingModel:
    problem: str
    id: str = "unusable"

    async def prepare(self) -> NoReturn:
        """This comes before anything of a turn's model call is logged."""
        raise UnusableAgent(self.problem)

    def stream(self, request: ModelRequest) -> AsyncIterator[ModelResponse]:
        raise UnusableAgent(self.problem)
