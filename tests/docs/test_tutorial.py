"""The tutorial's own blocks, in order, with the daemon's own Postgres. Only the model is scripted.

A block's first line says which file or terminal it is for. A `text` block is part of what the commands
before it print.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from perdure.machine.folders import cache_dir
from tests.support.daemon import free_port
from tests.support.model_script import wait_for
from tests.support.model_server import Call

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]
PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"^```(\w+)\n(?:# (.*?)\n)?(.*?)^```", PAGE[PAGE.index("\n## 1.") :], re.M | re.S)
READY = {"In the daemon's terminal": '"ready"', "In the worker's terminal": "Serving refund"}
PATIENCE_S = 180


def model(request):
    if request.tool_results:
        return request.tool_results[-1].content
    *dollars, order = map(int, re.findall(r"\d+", request.last_user_text))
    if dollars:
        return Call("refund", {"order": order, "dollars": dollars[0]})
    return Call("replace", {"order": order})


def steady(text):
    """Without the ids, times and column widths that differ from run to run."""
    return " ".join(re.sub(r"\.[0-9a-f]{10}\b|\d[\dms ]* ago|just now|\d+(\.\d+)? ?s\b", "", text).split())


class Reader:
    """Does as the page says, in `home`, and notes each command that fails."""

    def __init__(self, home, model_url, stack):
        self.folder, self.stack = home / "shop", stack
        self.folder.mkdir()
        self.env = os.environ | {
            "HOME": str(home),
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PERDURE_DATA_DIR": str(home / ".local/share/perdure"),
            "PERDURE_CACHE_DIR": str(cache_dir()),
            "ANTHROPIC_BASE_URL": model_url,
        }
        self.log, self.failures = home / "terminals.log", home / "failures"
        self.log.touch()
        self.address = f"127.0.0.1:{free_port()}"  # In place of the usual one.
        self.started, self.request_id = [], ""

    def run(self, commands):
        """Variables carry over from one block to the next, as in one terminal."""
        return "".join(self._run(line) for line in commands.splitlines())

    def _run(self, command):
        command = re.sub(r"\bID\b", self.request_id, command).replace("127.0.0.1:7437", self.address)
        script = f"""set -a; touch ~/variables; . ~/variables
            trap 'echo "$? $BASH_COMMAND" >> {self.failures}' ERR
            {command}
            export -p > ~/variables"""
        process = self._bash(script, subprocess.PIPE)
        output = process.communicate(timeout=PATIENCE_S)[0]
        print(f"$ {command}\n{output}")
        if hint := re.search(r"`perdure approve (\S+)`", output):
            self.request_id = hint[1]
        return output

    def start(self, commands, ready):
        commands = commands.replace("perdure serve", f"perdure serve --listen {self.address} --web off")
        with self.log.open("a") as log, self._until_logged(ready):
            self.started.append(self._bash(re.sub(r"(?m)^perdure ", "exec perdure ", commands), log))

    def edit(self, how, name, text):
        path = self.folder / name
        old = path.read_text() if how else ""
        if how == "Change in":
            new, count = re.subn(rf"(?m)^{text.split()[0]} = .*\n", text, old)
            assert count == 1
        with self._until_logged('"reloaded"') if how else contextlib.nullcontext():
            path.write_text(new if how == "Change in" else old + text)

    @contextlib.contextmanager
    def _until_logged(self, word):
        def count():
            return len(re.findall(word, self.log.read_text()))

        before = count()
        yield
        wait_for(lambda: count() > before, f"{word!r} in a terminal", PATIENCE_S)

    def _bash(self, script, output):
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen(
            ["bash", "-c", script], cwd=self.folder, env=self.env, process_group=0, **options
        )
        self.stack.callback(process.wait, PATIENCE_S)
        self.stack.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGTERM))
        return process


def test_a_reader_sees_what_the_page_shows(model_server, open_dir):
    model_server.always(model)
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: print(reader.log.read_text()))
        reader = Reader(open_dir, model_server.base_url, stack)
        output, unseen = "", []
        for language, heading, text in BLOCKS:
            if language == "text":
                unseen += [] if steady(text) in steady(output) else [text]
            elif language != "sh":
                reader.edit(*re.fullmatch(r"(?:(Add to|Change in) )?(\S+)", heading).groups(), text)
            elif heading:
                reader.start(text, READY[heading])
            else:
                output = reader.run(text)

        assert unseen == []
        assert [process.poll() for process in reader.started] == [-9, None, None]
        *waiting, last = reader.failures.read_text().splitlines()
        assert all(re.fullmatch(r"3 perdure run .* --until waiting", line) for line in waiting), waiting
        assert last == "1 perdure eval run"
        assert (reader.folder / "ledger.txt").read_text().split()[2::3] == ["$89", "$900", "$12"]
        assert (reader.folder / "warehouse.txt").read_text() == "reserve 1004\nship 1004\n"
        assert "call_claimed" in reader.run("perdure log mug --json")
        assert len(model_server.requests) == 8, "two for each session, and none for a replay"
