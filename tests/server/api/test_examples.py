"""Every example in docs/api.md runs, in order, against a real daemon with the page's own config."""

import ast
import asyncio
import base64
import http.server
import inspect
import os
import re
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import pytest

from perdure.machine import conda_prefix
from tests.support.daemon import eventually
from tests.support.model_server import Call, Reply

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/api.md").read_text()
SECRET = "whsec_" + base64.b64encode(b"a secret of twenty-four b").decode()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


def reply(request):
    prompt = request.last_user_text
    if request.tool_results:
        return "That is done."
    if order := re.fullmatch(r"Refund order (\d+)\.", prompt):
        return Reply("I will refund it.", Call("refund", {"order": int(order[1]), "amount": 100}))
    return {
        "Have billing refund order 11.": Call("subagent", {"agent": "billing", "prompt": "Refund order 11."}),
    }.get(prompt, Reply("Hel", "lo."))


@pytest.fixture
def receiver():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append((self.rfile.read(int(self.headers["content-length"])), dict(self.headers)))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def daemon(start_daemon, model_server, receiver, monkeypatch):
    model_server.always(reply)
    [config] = blocks("toml")
    config = config.replace('"openai:gpt-6.2-sol"', f'"openai:x"\nbase_url = "{model_server.base_url}"')
    config = re.sub(r"(?m)^url = .*", f'url = "http://127.0.0.1:{receiver.server_port}/"', config)
    assert config.count("base_url") == config.count("model =")
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    daemon = start_daemon(config, files={"shop.py": Path(__file__).with_name("shop.py").read_text()})
    monkeypatch.setenv("PERDURE_SERVER", daemon.address)
    monkeypatch.setenv("PERDURE_TOKEN", daemon.token)
    return daemon


@pytest.mark.timeout(300)
async def test_the_python_examples_run(daemon, receiver, capsys):
    async with daemon.client() as client:
        names = {"__name__": "__main__", "client": client}
        for number, source in enumerate(blocks("python"), 1):
            code = compile(source, f"example {number}", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if code.co_flags & inspect.CO_COROUTINE:
                await eval(code, names)
            else:
                await asyncio.to_thread(exec, code, names)

    printed = capsys.readouterr().out
    assert re.match(r"(Hel(lo\.)?)?\nstop, \d+ tokens\nHello\.\n", printed), printed
    assert "refund {'order': 8, 'amount': 100} ask:refund I will refund it.\n" in printed
    assert printed.endswith("answered allow by admin\n")
    wanted = {"approval.requested in order-9", "run.finished in order-9"}
    await eventually(lambda: wanted <= {names["receive"](*delivery) for delivery in receiver.received[:]})


@pytest.mark.system
@pytest.mark.timeout(900)
async def test_the_grpcurl_examples_list_the_services_and_run_an_agent(daemon):
    env = os.environ | {"PATH": f"{await conda_prefix('grpcurl') / 'bin'}:{os.environ['PATH']}"}
    script = "\n".join(blocks("sh"))
    done = subprocess.run(["sh", "-ec", script], env=env, capture_output=True, text=True, timeout=120)

    assert done.returncode == 0, done.stdout + done.stderr
    assert {f"perdure.v1.{name}" for name in re.findall(r"`(\w+Service)`", PAGE)} <= set(done.stdout.split())
    for words in ("message RunRequest", '"SERVING"', '"text": "Hello."', "Refunded 100 for order 7."):
        assert words in done.stdout
    assert done.stdout.count('"reason": "stop"') == 2


@pytest.mark.system
@pytest.mark.timeout(900)
def test_the_python_examples_pass_mypy_strict(tmp_path):
    whole_programs, fragments = "\n".join(blocks("python")[:2]), "\n".join(blocks("python")[2:])
    inside = f"async def rest(client: Client) -> None:\n{textwrap.indent(fragments, '    ')}"
    (tmp_path / "examples.py").write_text(f"{whole_programs}\n{inside}")
    options = ["--strict", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, "--cache-dir=.mypy_cache/examples"]
    checked = subprocess.run([*command, tmp_path / "examples.py"], cwd=ROOT, capture_output=True, text=True)

    assert checked.returncode == 0, checked.stdout + checked.stderr
