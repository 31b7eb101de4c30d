"""From `perdure init` to a daemon with its own Postgres, and the mistakes that people make on the way."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

from perdure.client import SyncClient
from tests.machine.processes import is_running
from tests.support.daemon import PERDURE, WAIT_TIMEOUT_S, Daemon, agent_table, free_port
from tests.support.model_server import Call, wait_for


@pytest.fixture
def starter(offline_perdure, open_dir, model_server, monkeypatch):
    """What `init` writes, on the scripted model, with one more agent whose model is not there."""
    monkeypatch.chdir(open_dir)
    offline_perdure("init")
    written = (open_dir / "perdure.toml").read_text()
    config = written.replace('model = "local"', f'base_url = "{model_server.base_url}"\nmodel = "openai:x"')
    assert config != written
    config += agent_table(model_server, "lost", base_url=f"http://127.0.0.1:{free_port()}/v1", retries=0)
    daemon = Daemon(open_dir, None, config)
    monkeypatch.setenv("PERDURE_SERVER", daemon.address)
    monkeypatch.setenv("PERDURE_TOKEN", daemon.token)
    yield daemon
    daemon.kill()
    print(daemon.output)


def refusal_of_serve(folder, *arguments):
    """The one line with which the real command refuses to start."""
    flags = {"--listen": "127.0.0.1:0", "--web": "off", "--data-dir": folder / "other"}
    flags |= dict(zip(arguments[::2], arguments[1::2], strict=True))
    command = [*PERDURE, "serve", *(f"{flag}={value}" for flag, value in flags.items())]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=WAIT_TIMEOUT_S)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    print(done.stderr)
    return done.stderr.removeprefix("perdure: ")


def says(line, *parts):
    return all(str(part) in line for part in parts)


@pytest.mark.timeout(300)
def test_the_starter_project_runs_and_each_mistake_gets_one_line(starter, offline_perdure, model_server):
    perdure, folder = offline_perdure, starter.folder
    assert says(perdure("run", "Hello", status=1).err, starter.address, "refused", "`perdure serve`")
    starter.start()

    model_server.script(Call("order_status", {"order": 1002}), Call("refund", {"order": 1002}), "Refunded.")
    session = perdure("run", "Refund order 1002.", "--detach").out.strip()
    with SyncClient() as client:
        wait_for(client.approvals, "the refund to wait for a person")
        perdure("approve", client.approvals()[0].id)
    assert says(perdure("watch", session).out, "lost in the post", "Refunded order 1002.")

    model_server.script(Call("refund", {"order": 1002}), "Refunded order 1002.")
    perdure("eval", "run", "--strict")
    assert len(list(folder.glob(".niceeval/*/summary.json"))) == 1

    assert says(perdure("run", "Hello", "--agent", "defualt", status=1).err, "defualt", "default")
    assert says(perdure("run", "Hello", "--agent", "lost", status=1).err, "could not be reached", "base_url")
    assert says(refusal_of_serve(folder, "--data-dir", starter.data_dir), starter.process.pid, "--data-dir")
    assert says(refusal_of_serve(folder, "--listen", starter.address), "port is in use", "--listen")

    postgres = int((starter.data_dir / "postgres/postmaster.pid").read_text().split()[0])
    assert is_running(postgres)
    starter.kill()
    wait_for(lambda: not is_running(postgres), "Postgres to stop after its daemon was killed")


def test_a_wrong_key_is_named_with_its_right_spelling(tmp_path):
    (tmp_path / "perdure.toml").write_text('[agents.support]\nmodle = "local"\n')

    assert says(refusal_of_serve(tmp_path), "perdure.toml", "agents.support", "modle", "model")


def test_a_database_out_of_reach_is_an_error_at_once(tmp_path):
    place = f"127.0.0.1:{free_port()}"
    line = refusal_of_serve(tmp_path, "--database", f"postgresql://ada:hunter2@{place}/agents")

    assert says(line, place, "refused", "Check the URL") and "hunter2" not in line


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("approve", "ID is missing. The request's id, as `perdure approvals` lists it."),
        ("token create ann", "--role is missing."),
        ("log s --after", "--after requires an argument."),
        ("start", "`perdure serve`"),
        ("stop", "SIGTERM"),
        ("status", "`perdure doctor`"),
    ],
)
def test_a_first_guess_at_a_command_is_told_what_to_type(offline_perdure, words, said):
    assert said in offline_perdure(*words.split(), status=2).err


def test_a_worker_in_the_wrong_folder_says_where_it_looked(offline_perdure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "needy.py").write_text("import not_installed")

    assert str(tmp_path) in offline_perdure("worker", "absent.tools", "--pool", "p", status=1).err
    line = offline_perdure("worker", "needy", "--pool", "p", status=1).err
    assert "not_installed" in line and str(tmp_path) not in line


def test_make_finishes_a_virtual_environment_that_was_left_without_pip(tmp_path):
    """Debian's Python leaves one when the package python3-venv is missing."""
    for name in ("pyproject.toml", "requirements-dev.txt"):
        (tmp_path / name).touch()
    venv.create(tmp_path / ".venv", symlinks=True)
    make = ["make", "--dry-run", "-f", Path(__file__).parents[2] / "Makefile", "setup", "PYTHON=python3"]

    planned = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "python3 -m venv .venv" in planned.splitlines()
