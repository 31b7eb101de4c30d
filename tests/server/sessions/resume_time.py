"""`python -m tests.server.sessions.resume_time`: how soon after "ready" a killed daemon resumes its runs.

The daemon has its embedded Postgres and the default intervals. A run has resumed when the model is called
again. The waiting approval is answered as soon as the daemon is ready, and its tool runs before that call.
"""

import asyncio
import sys
import time
from datetime import datetime

import tests.conftest  # noqa: F401 - It keeps the developer's own daemon, database and keys out of reach.
from perdure.server.config import ServerConfig
from tests.support.daemon import Daemon, eventually
from tests.support.model_server import Call, Hold, Reply, ScriptedModel
from tests.support.postgres import open_folder
from tests.support.shop_fixtures import Shop, finished, pending

TRIALS = 3
LIMIT_S = 2.0


async def measure(shop, daemon):
    hold = Hold()
    called_again = {}

    def noting(moment, reply):
        def note(_):
            called_again[moment] = time.time()
            return reply

        return note

    streaming = shop.script(noting("model stream", Reply("All ", hold, "done.")))
    in_tool = shop.script(Call("deploy", {"gate": "never"}), noting("tool", "I will check."))
    waiting = shop.script(Call("refund", {"amount": 5}), noting("approval", "Refunded."))
    async with daemon.client() as client:
        for name in (streaming, in_tool, waiting):
            await client.start(name, session=name)
        await hold.reached()
        await eventually(lambda: shop.journal(in_tool))
        [request] = await pending(client, waiting)

    daemon.kill()
    hold.release()
    daemon.start()
    async with daemon.client() as client:
        await client.approve(request.id)
        for name in (streaming, in_tool, waiting):
            assert (await finished(client, name))[-1].reason == "stop"

    assert (shop.journal(in_tool), shop.journal(waiting)) == (["deploy"], ["refund 5 0"])
    ready = datetime.fromisoformat(daemon.logged("ready")[-1]["timestamp"]).timestamp()
    return {moment: at - ready for moment, at in called_again.items()}


def main():
    defaults = ServerConfig().model_dump(include={"poll_interval_s"})
    with open_folder() as folder, ScriptedModel() as model:
        shop = Shop(folder, model)
        daemon = Daemon(folder / "daemon", None, shop.config(), **shop.daemon_options(**defaults))
        try:
            daemon.start()
            trials = [asyncio.run(measure(shop, daemon)) for _ in range(TRIALS)]
            daemon.stop()
        finally:
            daemon.kill()
    for moment in ("model stream", "tool", "approval"):
        print(f"{moment:<13}", *(f"{trial[moment]:.2f} s" for trial in trials))
    sys.exit(max(max(trial.values()) for trial in trials) >= LIMIT_S)


if __name__ == "__main__":
    main()
