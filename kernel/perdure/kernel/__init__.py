"""A small, provider-agnostic agent kernel whose whole state is an event log. It does no I/O of its own.

from perdure.kernel import create_agent, fake_provider

agent = create_agent(model=fake_provider(["hi"]))
result = await agent.send("hello")
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

# The exports are listed in public.py, and load on first use: a client needs only the events.
if TYPE_CHECKING:
    from perdure.kernel.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        may_be_export = name.isidentifier() and name[0] != "_" and not find_spec(f"{__name__}.{name}")
        if may_be_export or name == "__all__":
            public = import_module(f"{__name__}.public")
            globals().update({export: getattr(public, export) for export in ["__all__", *public.__all__]})
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return __getattr__("__all__")
