"""A small, provider-agnostic agent kernel whose whole state is an event log. It does no I/O of its own.

from perdure.kernel import create_agent, fake_provider

agent = create_agent(model=fake_provider(["hi"]))
result = await agent.send("hello")
"""

import lazy_loader

# The names are listed in __init__.pyi. Each loads on first use, since a client needs only the events.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
