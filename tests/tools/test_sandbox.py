import os
import socket
import sys

import pytest

from perdure.machine import SetupError
from perdure.tools import BubblewrapSandbox, run_command
from tests.tools.helpers import files_in, make_files


@pytest.fixture
async def run(tmp_path):
    """Runs a command in tmp_path/data/mine."""
    await BubblewrapSandbox.check(install=True)
    workspace = make_files(tmp_path / "data" / "mine", {})
    return lambda command, **settings: run_command(BubblewrapSandbox(**settings), workspace, command, 60)


@pytest.mark.system
async def test_only_the_workspace_is_writable(run, tmp_path):
    shown = make_files(tmp_path / "shown", {"a": "1"})
    result = await run(
        f"echo ok > here; cat {shown}/a; echo 2 > {shown}/a; echo 2 > ../beside", readable=[shown]
    )
    assert result.output.startswith("1") and "Read-only file system" in result.output
    assert files_in(tmp_path) == {"shown/a": b"1", "data/mine/here": b"ok\n"}


@pytest.mark.system
@pytest.mark.parametrize("parent_is_shown", [False, True])
async def test_homes_data_and_other_workspaces_are_hidden(run, tmp_path, monkeypatch, parent_is_shown):
    secrets = ["home/.key", "data/token", "data/theirs/notes", "named/file", "one-file"]
    make_files(tmp_path, dict.fromkeys(secrets, "secret") | {"data/mine/own": "visible"})
    (tmp_path / "alias").symlink_to("named")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PERDURE_DATA_DIR", str(tmp_path / "data"))
    result = await run(
        f"cat own; cd {tmp_path}; cat {' '.join(secrets)} 2>/dev/null",
        readable=[tmp_path] * parent_is_shown,
        hidden=[tmp_path / "alias", tmp_path / "one-file"],
    )
    assert result.output == "visible"


@pytest.mark.system
async def test_a_loopback_server_is_reached_only_with_the_network_on(run):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f"echo hi > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert "refused" in (await run(command)).output
        assert (await run(command, network=True)).exit_code == 0


@pytest.mark.system
async def test_a_unix_socket_is_reached_only_if_its_folder_is_shown(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("db")
    with socket.create_server(str(folder / "s"), family=socket.AF_UNIX):
        command = f"python -c \"import socket; socket.socket(socket.AF_UNIX).connect('{folder}/s')\""
        assert "FileNotFoundError" in (await run(command, python=True, network=True)).output
        assert (await run(command, python=True, readable=[folder])).exit_code == 0


@pytest.mark.system
async def test_a_command_has_no_capabilities_and_cannot_see_its_host(run):
    result = await run(f"grep CapEff /proc/self/status; grep -s pytest /proc/{os.getpid()}/cmdline")
    assert result.output.split() == ["CapEff:", "0" * 16]


@pytest.mark.system
async def test_memory_and_processes_are_limited(run):
    allocate = "python -c 'bytearray({} << 20)'"
    assert (await run(allocate.format(10), python=True, memory_mb=64)).exit_code == 0
    assert "MemoryError" in (await run(allocate.format(100), python=True, memory_mb=64)).output
    assert "No space left" in (await run("head -c 70M /dev/zero > /tmp/f", memory_mb=64)).output
    result = await run("for n in {1..40}; do sleep 50 & done; wait", processes_max=20)
    assert result.exit_code and not result.timed_out
    assert ("limit of 20 processes" if os.getuid() == 0 else "fork") in result.output


@pytest.mark.system
async def test_the_running_python_can_run_tests_inside(run, tmp_path):
    make_files(tmp_path / "data" / "mine", {"test_a.py": "def test_a(): assert 1 + 1 == 2"})
    result = await run(f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q", python=True)
    assert "1 passed" in result.output


@pytest.mark.parametrize(
    ("bwrap", "remedy"), [(None, "install bubblewrap"), ("echo denied; exit 1", "denied.*namespaces")]
)
async def test_a_machine_that_cannot_confine_commands_is_told_the_remedy(
    tmp_path, monkeypatch, bwrap, remedy
):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PERDURE_CACHE_DIR", str(tmp_path))
    if bwrap:
        make_files(tmp_path, {"bwrap": f"#!/bin/sh\n{bwrap}\n"}).joinpath("bwrap").chmod(0o755)
    with pytest.raises(SetupError, match=f'{remedy}.*sandbox = "none"'):
        await BubblewrapSandbox.check()
