import os
import stat
from pathlib import Path

import pytest

from perdure.machine import DataFolderLock, SetupError, cache_dir, data_dir, file_lock, make_folder
from tests.machine.processes import python_process


def test_root_keeps_its_folders_outside_its_home(monkeypatch):
    monkeypatch.delenv("PERDURE_CACHE_DIR", raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert (data_dir(), cache_dir()) == (Path("/var/lib/perdure"), Path("/var/cache/perdure"))


def test_variables_override_the_folders(monkeypatch):
    monkeypatch.setenv("PERDURE_DATA_DIR", "~/data")
    monkeypatch.setenv("PERDURE_CACHE_DIR", "cache")
    assert (data_dir(), cache_dir()) == (Path.home() / "data", Path.cwd() / "cache")


def test_new_folders_cannot_be_listed_by_others_and_old_ones_are_left_alone(tmp_path):
    tmp_path.chmod(0o750)
    made = make_folder(tmp_path / "a" / "b")
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, made.parent, made)]
    private = 0o711 if os.geteuid() == 0 else 0o700
    assert modes == [0o750, private, private]


def test_a_file_where_a_folder_should_be_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match=r"Cannot create the folder .*file"):
        make_folder(tmp_path / "file")


def test_a_setup_error_is_one_printable_line():
    assert str(SetupError("first\n  second\r\n\x1b[2Jé")) == "first second [2Jé"


def test_a_second_daemon_is_refused_until_the_first_is_killed_whatever_its_children_do(tmp_path):
    code = """
        import os, pathlib, subprocess, sys
        from perdure.machine import DataFolderLock
        DataFolderLock(pathlib.Path(sys.argv[1])).acquire()
        subprocess.Popen(["cat"], close_fds=False)
        if os.fork():
            print("locked")
    """
    with python_process(code, tmp_path) as first:
        first.stdout.readline()
        with pytest.raises(SetupError, match=rf"pid {first.pid}\).*--data-dir"):
            DataFolderLock(tmp_path).acquire()
        first.kill()
        first.wait()
        with DataFolderLock(tmp_path):
            assert (tmp_path / "daemon.lock").read_text() == f"{os.getpid()}\n"


async def test_the_wait_for_a_lock_is_bounded(tmp_path):
    async with file_lock(tmp_path / "lock", timeout_s=0, refusal="unused"):
        with pytest.raises(SetupError, match="still taken"):
            async with file_lock(tmp_path / "lock", timeout_s=0.05, refusal="still taken"):
                pass


def test_a_released_folder_names_no_pid(tmp_path):
    with DataFolderLock(tmp_path):
        assert int((tmp_path / "daemon.lock").read_text()) == os.getpid()
    assert not (tmp_path / "daemon.lock").read_text().strip()
