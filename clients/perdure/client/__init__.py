"""The Python client of a perdure daemon. It yields the kernel's own events.

async with Client() as client:
    async for event in client.run("hello"):
        print(event)
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
