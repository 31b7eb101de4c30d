"""The wheel is whole, and the tour runs from it. Only the model is scripted."""

import signal
import subprocess
import zipfile
from pathlib import Path

import pexpect
import pytest

from tests.install.tour import LAST_WORDS, Tour
from tests.support.daemon import free_port
from tests.support.model_server import Call, Hold, Reply

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
WRITE = Call("write_file", {"path": "hello.txt", "content": "Still here."})
KEPT = [".niceeval", "perdure.toml", "workspace"]


@pytest.fixture
def tour(from_wheel, open_dir, model_server):
    nowhere = f"127.0.0.1:{free_port()}"
    users_own = {"PERDURE_SERVER": nowhere, "PERDURE_DATABASE_URL": f"postgresql://{nowhere}/mine"}
    return Tour(from_wheel, open_dir, "--model", "openai:x", "--base-url", model_server.base_url, **users_own)


def run(tour):
    return subprocess.run(tour.command, stdin=subprocess.DEVNULL, capture_output=True, **tour.options)


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    sources = [path for path in ROOT.glob("[!.]*/perdure/**/*") if "__pycache__" not in path.parts]

    assert held == {"/".join(path.relative_to(ROOT).parts[1:]) for path in sources if path.is_file()}
    assert {f"perdure/{name.split('/')[1]}/py.typed" for name in held} <= held
    assert held >= {
        "perdure/web/templates/base.html",
        "perdure/web/static/base.css",
        "perdure/migrations/versions/v0001_event_log.py",
        "perdure/v1/events.proto",
        "perdure/providers/local/smollm2_tools.jinja",
    }


def test_every_module_imports_with_only_the_declared_dependencies(wheel, from_wheel, open_dir):
    names = [name[:-3] for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".py")]
    modules = {name.removesuffix("/__init__").replace("/", ".") for name in names}
    # These run when they are imported, or are for pytest to import.
    modules -= {"perdure.cli.__main__", "perdure.migrations.env", "perdure.pytest_plugin"}
    modules -= {"perdure.pytest_plugin.storage"}
    imports = "\n".join(f"import {name}" for name in sorted(modules) if not name.endswith("_suite"))

    subprocess.run([Path(from_wheel).with_name("python"), "-c", imports], cwd=open_dir, check=True)


def test_with_no_terminal_the_tour_approves_one_call_and_keeps_only_its_results(tour, model_server):
    model_server.script(WRITE, Call("write_file", {"path": "more.txt", "content": "More"}), "Written.")
    done = run(tour)

    assert (done.returncode, LAST_WORDS in done.stdout) == (0, True), done.stdout + done.stderr
    assert all(words in done.stdout for words in ("$ kill -9", "approval_resolved", "summary.json"))
    assert tour.written() == {"hello.txt": "Still here."}
    assert tour.files_left() == KEPT


@pytest.mark.parametrize(("answer", "files"), [("y", {"hello.txt": "Still here."}), ("n", {})])
def test_on_a_terminal_the_tour_asks(tour, model_server, answer, files):
    model_server.script(WRITE, "That is that.")
    with tour.on_terminal() as terminal:
        terminal.expect_exact("[y]es")
        assert not tour.written()
        terminal.send(f"{answer}\r")
        terminal.expect_exact(LAST_WORDS)
        terminal.expect(pexpect.EOF)
        assert terminal.wait() == 0

    assert (tour.written(), tour.files_left()) == (files, KEPT)


@pytest.mark.parametrize("moment", ["model", "prompt", "SIGTERM"])
def test_an_interrupted_tour_leaves_nothing(tour, model_server, moment):
    hold = Hold()
    model_server.script(WRITE if moment == "prompt" else Reply(hold))
    with tour.on_terminal() as terminal:
        terminal.expect_exact("[y]es") if moment == "prompt" else hold.wait_until_reached(timeout_s=300)
        assert tour.processes()
        terminal.kill(signal.SIGTERM) if moment == "SIGTERM" else terminal.sendintr()
        terminal.expect(pexpect.EOF)
        assert "Traceback" not in terminal.before
        assert terminal.wait() == 130

    assert tour.files_left() == []


def test_the_tour_fails_if_the_model_does_not_write(tour, model_server):
    model_server.script("I would rather not.")
    done = run(tour)

    assert done.returncode == 1 and LAST_WORDS not in done.stdout
    assert done.stderr.splitlines()[-1].startswith("perdure: openai:x answered without calling write_file.")
    assert tour.files_left() == []


def test_the_tour_fails_if_the_model_is_unknown(from_wheel, open_dir):
    tour = Tour(from_wheel, open_dir, "--model", "opnai:x")
    done = run(tour)

    assert done.returncode == 1 and "Did you mean 'openai:x'?" in done.stderr
    assert "Traceback" not in done.stderr and tour.files_left() == []
