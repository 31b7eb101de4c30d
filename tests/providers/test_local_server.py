"""The local model's life cycle, with a stand-in for llama-server and a model hub on loopback."""

import asyncio
import hashlib
import json
import os
import signal
import sys
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from perdure.machine import SetupError
from perdure.providers.local import fetch
from perdure.providers.local.server import LocalServer
from tests.machine.processes import is_running, python_process, until

WEIGHTS = b"GGUF" + bytes(1000)
OTHER_CHOICES = "openai:NAME, anthropic:NAME, ollama:NAME, local:FILE.gguf"
LLAMA_SERVER = """
import http.server, json, os, sys
options = dict(zip(sys.argv, sys.argv[1:]))
with open(sys.argv[0] + ".pids", "a") as pids:
    print(os.getpid(), file=pids)
if os.path.getsize(options["--model"]) < 10:
    sys.exit("error loading model: it is cut short")
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        assert self.headers["Authorization"] == "Bearer " + os.environ["LLAMA_API_KEY"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"default_generation_settings": {"n_ctx": 2048}}).encode())
http.server.HTTPServer((options["--host"], int(options["--port"])), Handler).serve_forever()
"""


class HubHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        if self.path.startswith("/api/models/acme/tiny"):
            listing = [{"rfilename": name} for name in self.server.files]
            body = json.dumps({"id": "acme/tiny", "sha": "a" * 40, "siblings": listing}).encode()
        else:
            body = self.server.files.get(self.path.rpartition("/")[2], b"")
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if self.path.endswith(".gguf"):
            self.server.downloads.append(self.path.rpartition("/")[2])
            self.server.flowing.wait(60)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {"tiny-F16.gguf": WEIGHTS + b"16", "tiny-Q4_K_M.gguf": WEIGHTS}
        server.downloads, server.flowing = [], threading.Event()
        server.flowing.set()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
        monkeypatch.setenv("PERDURE_CACHE_DIR", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.flowing.set()
        server.shutdown()


@pytest.fixture
def started(tmp_path, monkeypatch, hub):
    """Puts the stand-in on the PATH. Gives the pid of each copy that has been started."""
    program, pids = tmp_path / "llama-server", tmp_path / "llama-server.pids"
    program.write_text(f"#!{sys.executable}{LLAMA_SERVER}")
    program.chmod(0o755)
    pids.touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda: [int(pid) for pid in pids.read_text().split()]


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "my model.gguf").write_bytes(WEIGHTS)
    return tmp_path / "my model.gguf"


async def test_callers_share_one_server_which_is_replaced_if_it_dies(started, weights):
    server = LocalServer(str(weights))
    [url] = set(await asyncio.gather(*(server.start() for _ in range(5))))
    assert url.startswith("http://127.0.0.1:") and url.endswith("/v1")
    assert server.context_window == 2048
    [first] = started()

    os.kill(first, signal.SIGKILL)
    await until(lambda: not is_running(first))
    await server.start()
    [_, second] = started()
    assert is_running(second)
    await server.stop()
    assert not is_running(second)


async def test_the_server_can_be_stopped_from_a_later_event_loop(started, weights):
    server = LocalServer(str(weights))
    await asyncio.to_thread(asyncio.run, server.start())
    await server.stop()
    [pid] = started()
    assert not is_running(pid)


async def test_the_server_dies_with_its_parent(started, weights):
    code = """
        import asyncio, sys
        from perdure.providers.local.server import LocalServer
        print(asyncio.run(LocalServer(sys.argv[1]).start()))
    """
    with python_process(code, weights) as parent:
        parent.stdout.readline()
        [pid] = started()
        assert is_running(pid)
    await until(lambda: not is_running(pid))
    assert not list(weights.parent.glob("perdure-llama-*"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "there is no file"), (b"<html>", "is not a GGUF file"), (b"GGUF", "it is cut short")],
)
async def test_a_bad_file_is_refused_with_the_cause_and_the_other_choices(started, tmp_path, content, cause):
    if content:
        (tmp_path / "bad.gguf").write_bytes(content)
    with pytest.raises(SetupError, match=f"{cause}.*{OTHER_CHOICES}"):
        await LocalServer(str(tmp_path / "bad.gguf")).start()


async def test_a_repository_is_fetched_once_with_its_size_stated_first(started, hub, capfd):
    first, second = await asyncio.gather(fetch("acme/tiny"), fetch("acme/tiny"))
    assert first == second == await fetch("acme/tiny")
    assert first.read_bytes() == WEIGHTS
    assert hub.downloads == ["tiny-Q4_K_M.gguf"]
    out, err = capfd.readouterr()
    assert out == ""
    assert err.index("(0 MB)") < err.index("100%")


@pytest.mark.parametrize(
    ("model", "cause"),
    [("acme/absent", "answered 404"), ("acme/tiny/other.gguf", "name one of its files.*tiny-F16.gguf")],
)
async def test_a_model_that_the_hub_lacks_is_refused_with_the_other_choices(started, model, cause):
    with pytest.raises(SetupError, match=f"{model}.*{cause}.*{OTHER_CHOICES}"):
        await fetch(model)


async def test_a_fetch_that_was_killed_leaves_nothing_that_is_trusted(started, hub):
    code = """
        import asyncio
        from perdure.providers.local import fetch
        asyncio.run(fetch("acme/tiny/tiny-F16.gguf"))
    """
    hub.flowing.clear()
    with python_process(code):
        await until(lambda: hub.downloads)
    hub.flowing.set()
    path = await fetch("acme/tiny/tiny-F16.gguf")
    assert path.read_bytes() == WEIGHTS + b"16"
    assert sorted(file.suffix for file in path.parent.iterdir()) == [".gguf", ".lock"]


async def test_a_fetch_outlasts_a_cancelled_caller_but_not_a_stop(started, hub, tmp_path):
    hub.flowing.clear()
    server = LocalServer("acme/tiny")
    impatient, patient = asyncio.create_task(server.start()), asyncio.create_task(server.start())
    await until(lambda: hub.downloads)
    impatient.cancel()
    assert (await asyncio.wait([patient], timeout=0.1))[1] == {patient}
    await server.stop()
    with pytest.raises(SetupError, match="stopped while it was starting"):
        await patient
    assert [file.suffix for file in (tmp_path / "cache" / "models").iterdir()] == [".lock"]


def complete(url, api_key, prompt, **options):
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 60, **options}
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=600) as response:
        return json.load(response)["choices"][0]["message"]


@pytest.mark.live
async def test_the_default_model_follows_a_schema_calls_a_tool_and_wants_its_key():
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": city}}
    tool = {"name": "weather", "description": "Get a city's weather.", "parameters": city}
    server = LocalServer()
    try:
        url = await server.start()
        answer = complete(url, server.api_key, "Capital of France? Answer in JSON.", response_format=schema)
        assert json.loads(answer["content"]) == {"city": "Paris"}

        tools = [{"type": "function", "function": tool}]
        [call] = complete(url, server.api_key, "What is the weather in Paris?", tools=tools)["tool_calls"]
        assert call["function"]["name"] == "weather"
        assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}

        with pytest.raises(urllib.error.HTTPError, match="401"):
            complete(url, "wrong", "Hello")
    finally:
        await server.stop()
