"""The daemon of `perdure serve`, inside an application.

async with serve(agents={"support": agent}) as daemon:
    result = await daemon.client.send("Hello", until="waiting")
"""

from perdure.embed.serving import Daemon, serve

__all__ = ["Daemon", "serve"]
