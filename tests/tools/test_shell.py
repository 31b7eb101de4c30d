import asyncio

import pytest

from perdure.kernel import tool_call
from perdure.kernel.interfaces.strategies import NoopSandbox
from perdure.tools import BubblewrapSandbox, files_at, run_command
from tests.machine.processes import python_process, until
from tests.tools.helpers import Sleepers, Worker


@pytest.fixture(params=[NoopSandbox, pytest.param(BubblewrapSandbox, marks=pytest.mark.system)])
async def sandbox(request):
    if request.param is BubblewrapSandbox:
        await BubblewrapSandbox.check(install=True)
    return request.param()


async def test_the_result_ends_with_the_exit_code(worker, sandbox):
    worker.agent.sandbox = sandbox
    assert await worker.text("bash", command="cat; yes | head -1; echo é >&2") == "y\né\n[exit code 0]"
    assert await worker.error("bash", command="printf 'a\\0b\\xff'; exit 3") == "a\0b\ufffd\n[exit code 3]"
    assert (await worker.error("bash", command="kill -9 $$")).endswith("[exit code 137]")
    assert "not run" in await worker.error("bash", command="echo \0")


async def test_long_output_keeps_its_start_and_end(worker):
    output = await worker.text("bash", command="seq 500000")
    assert output.startswith("1\n2\n") and output.endswith("500000\n[exit code 0]")
    assert "characters were cut" in output and len(output) < 30_100


async def test_a_command_inherits_no_environment(sandbox, tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_SECRET", "hunter2")
    result = await run_command(sandbox, tmp_path, "compgen -e", 60)
    assert set(result.output.split()) <= {"HOME", "LANG", "PATH", "TERM", "PWD", "SHLVL", "OLDPWD"}
    assert "PATH" in result.output


async def test_a_timeout_ends_a_command_that_floods_and_ignores_signals(worker, sandbox):
    worker.agent.sandbox, sleepers = sandbox, Sleepers()
    result = await worker.error("bash", command=f"trap '' TERM; yes & {sleepers.command}", timeout_s=0.5)
    assert result.endswith("[stopped after 0.5 s]\n[exit code 137]")
    await until(lambda: sleepers.count == 0)


async def test_no_process_outlives_its_command(sandbox, tmp_path):
    sleepers, command = Sleepers(), "until [ -e go ]; do sleep 0.02; done"
    running = asyncio.create_task(run_command(sandbox, tmp_path, f"{sleepers.command} & {command}", 60))
    await until(lambda: sleepers.count == 3)
    (tmp_path / "go").touch()
    assert (await running).exit_code == 0
    await until(lambda: sleepers.count == 0)


async def test_no_process_outlives_a_cancel(worker, sandbox):
    worker.agent.sandbox, sleepers = sandbox, Sleepers()
    running = asyncio.create_task(worker.call("bash", command=f"touch half; {sleepers.command}"))
    await until(lambda: sleepers.count == 3)
    running.cancel()
    await asyncio.wait([running])
    await until(lambda: sleepers.count == 0)
    assert list(files_at(await worker.agent.history())) == ["half"]


async def test_no_process_outlives_a_killed_host(sandbox, tmp_path):
    code = """
        import pathlib, pkgutil, sys, uvloop, perdure.tools
        sandbox = pkgutil.resolve_name(sys.argv[1])()
        uvloop.run(perdure.tools.run_command(sandbox, pathlib.Path(sys.argv[2]), sys.argv[3], None))
    """
    sleepers = Sleepers()
    with python_process(code, f"{sandbox.__module__}:{type(sandbox).__name__}", tmp_path, sleepers.command):
        await until(lambda: sleepers.count == 3)
    await until(lambda: sleepers.count == 0)


async def test_a_background_command_can_be_read_and_stopped(worker):
    sleepers, id = Sleepers(), "task-call00001"
    started, output, stopped = await worker.run(
        tool_call("bash", command=f"touch made; echo ready; {sleepers.command}", background=True),
        tool_call("bash_output", id=id, wait_s=60),
        tool_call("bash_stop", id=id),
    )
    assert id in started.content
    assert (output.content, stopped.content) == ("ready\n[running; cursor 6]", f"Stopped {id}.")
    assert [event.status for event in await worker.events("background_completed")] == ["cancelled"]
    assert list(files_at(await worker.agent.history())) == ["made"]
    assert "Running: none" in await worker.error("bash_output", id="nope")
    await until(lambda: sleepers.count == 0)


async def test_a_background_commands_end_and_changes_are_logged(tmp_path):
    worker = Worker(tmp_path)
    await worker.text("bash", command="echo built | tee out", background=True)
    (ended,) = await worker.events("background_completed")
    (changed,) = await worker.events("workspace_changed")
    assert (ended.content, changed.changes[0].content) == ("built\n[exit code 0]", b"built\n")
    assert changed.seq < ended.seq


async def test_a_filter_waits_for_a_whole_line_that_matches(worker):
    id = "task-call00001"
    command = r"printf 'ok\nFAIL 1\r\nok\nFA'; until [ -e go ]; do sleep 0.02; done; echo IL 2; sleep 100"
    _, first, bad, _, second, _ = await worker.run(
        tool_call("bash", command=command, background=True),
        tool_call("bash_output", id=id, wait_s=60, filter=r"^FAIL \d$"),
        tool_call("bash_output", id=id, filter="(?=x)"),
        tool_call("write_file", path="go", content=""),
        tool_call("bash_output", id=id, cursor=14, wait_s=60, filter="^FAIL"),
        tool_call("bash_stop", id=id),
    )
    assert (first.content, second.content) == (
        "FAIL 1\r\n[running; cursor 14]",
        "FAIL 2\n[running; cursor 21]",
    )
    assert bad.status == "failed" and "Invalid pattern" in bad.content
