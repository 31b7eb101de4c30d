"""A small, provider-agnostic agent kernel whose whole state is an event log. It does no I/O of its own.

from perdure.kernel import create_agent, fake_provider

agent = create_agent(model=fake_provider(["hi"]))
result = await agent.send("hello")
"""

# The exports are listed in public.py, and load on first use: a client needs only the events.

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from perdure.kernel.public import *  # noqa: F403

_ALSO_MODULES = frozenset({"compaction", "policy", "tool_call"})


class _LazyPackage(ModuleType):
    def __getattr__(self, name: str) -> Any:
        is_module = name not in _ALSO_MODULES and importlib.util.find_spec(f"{__name__}.{name}")
        if name == "__all__" or not (is_module or name.startswith("_")):
            public = importlib.import_module(f"{__name__}.public")
            vars(self).update({export: getattr(public, export) for export in ["__all__", *public.__all__]})
        if name not in vars(self):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return vars(self)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a submodule binds its name here, which must not hide the export of the same name.
        if not (name in _ALSO_MODULES and isinstance(value, ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*self.__all__, *vars(self)})


sys.modules[__name__].__class__ = _LazyPackage
