import asyncio
import signal

import pytest

from perdure.machine import Child, SetupError
from tests.machine.processes import is_running, python_process, until


async def test_a_child_and_its_own_children_die_when_the_parent_is_killed(tmp_path):
    code = """
        import pathlib, sys
        from perdure.machine import Child
        Child(["sh", "-c", "sleep 100 & echo $$ $!; wait"], log=pathlib.Path(sys.argv[1]))
    """
    log = tmp_path / "log"
    with python_process(code, log):
        await until(lambda: log.exists() and log.read_text())
        pids = log.read_text().split()
        assert [is_running(pid) for pid in pids] == [True, True]
    await until(lambda: not any(map(is_running, pids)))


async def test_a_forked_copy_of_the_parent_does_not_keep_the_child_alive():
    code = """
        import os
        from perdure.machine import Child
        pid = Child(["sleep", "100"], log=None).pid
        if os.fork():
            print(pid)
    """
    with python_process(code) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
        await until(lambda: not is_running(pid))


async def test_a_child_outlives_the_thread_that_started_it(tmp_path):
    def in_a_thread():
        return asyncio.run(asyncio.to_thread(Child, ["sleep", "100"], log=None, stop_signal=signal.SIGTERM))

    child = await asyncio.to_thread(in_a_thread)
    assert await child.wait(0.2) is None
    await child.stop()
    assert child.returncode == -signal.SIGTERM


async def test_a_child_that_ignores_its_stop_signal_is_killed(tmp_path):
    command = ["sh", "-c", "trap '' TERM; echo ready; sleep 100"]
    child = Child(command, log=tmp_path / "log", stop_signal=signal.SIGTERM)
    await until(lambda: child.last_output() == ["ready"])
    await child.stop(grace_s=0.1)
    await until(lambda: child.returncode == -signal.SIGKILL)


def test_a_missing_program_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"Cannot run .*absent"):
        Child([tmp_path / "absent"], log=None)
