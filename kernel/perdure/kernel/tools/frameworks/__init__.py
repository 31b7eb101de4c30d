"""The tools of LangChain, OpenAI Agents and Pydantic AI. Each is imported only for a tool of its own."""

from collections.abc import Callable

from perdure.kernel.tools.frameworks.adapter import Adapter
from perdure.kernel.tools.frameworks.langchain import LangChainAdapter
from perdure.kernel.tools.frameworks.openai_agents import OpenAIAgentsAdapter
from perdure.kernel.tools.frameworks.pydantic_ai import PydanticAIAdapter

_ADAPTERS: dict[str, Callable[[object, type], Adapter]] = {
    "langchain_core.tools.base.BaseTool": LangChainAdapter,
    "agents.tool.FunctionTool": OpenAIAgentsAdapter,
    "pydantic_ai.tools.Tool": PydanticAIAdapter,
}


def adapter_for(value: object) -> Adapter | None:
    """`None` if it is no framework's tool. Raises `TypeError` for one that would not run as it was meant."""
    base = _known_base(value)
    return _ADAPTERS[_full_name(base)](value, base) if base else None


def is_adaptable(value: object) -> bool:
    return _known_base(value) is not None


def _known_base(value: object) -> type | None:
    return next((base for base in type(value).__mro__ if _full_name(base) in _ADAPTERS), None)


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
