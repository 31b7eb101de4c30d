import asyncio

import pytest

from perdure.kernel.internal import IdleTimeout


async def test_many_waits_share_one_timer(monkeypatch):
    loop, timers = asyncio.get_running_loop(), []
    call_at = loop.call_at
    monkeypatch.setattr(loop, "call_at", lambda *given: timers.append(call_at(*given)) or timers[-1])
    timeout = IdleTimeout(600)
    for _ in range(100):
        with timeout:
            await asyncio.sleep(0)
    timeout.close()
    assert [timer.cancelled() for timer in timers] == [True]


@pytest.mark.parametrize("first_s", [0.001, 600], ids=["an earlier timer", "a later timer"])
async def test_each_wait_has_its_own_deadline(first_s):
    timeout, loop = IdleTimeout(first_s), asyncio.get_running_loop()
    with timeout:
        pass
    timeout.seconds = 0.03
    for _ in range(2):
        began = loop.time()
        with pytest.raises(TimeoutError), timeout:
            await asyncio.Event().wait()
        assert loop.time() - began > 0.02 and not asyncio.current_task().cancelling()


async def test_time_between_waits_does_not_count():
    with (timeout := IdleTimeout(0.001)):
        pass
    await asyncio.sleep(0.01)
    with timeout:
        assert not asyncio.current_task().cancelling()
    timeout.close()


async def test_a_cancel_that_comes_with_the_deadline_is_still_a_cancel():
    async def wait():
        with IdleTimeout(0):
            try:
                await asyncio.Event().wait()
            finally:
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(wait())
