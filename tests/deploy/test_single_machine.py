"""The compose file, the image's sources and the systemd unit, as far as needs no container engine."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from perdure.server.config import ServerConfig, load_config
from perdure.server.observability.telemetry import Destinations, find_destinations
from tests.support import debian
from tests.support.daemon import PERDURE, agent_table
from tests.support.model_server import Call

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
SECRETS = {"PERDURE_TOKEN": "a-token", "POSTGRES_PASSWORD": "p@ss/word"}


def test_the_compose_file_passes_config_and_its_replicas_read_their_settings(program, tmp_path, monkeypatch):
    command = [program("docker-compose", "docker-compose"), "-f", DEPLOY / "compose/compose.yaml", "config"]
    options = {"capture_output": True, "text": True}

    refused = subprocess.run(command, env={"HOME": str(tmp_path)}, **options)
    done = subprocess.run([*command, "--format=json"], env={"HOME": str(tmp_path), **SECRETS}, **options)

    assert refused.returncode != 0 and "long random text" in refused.stderr
    assert (done.returncode, done.stderr) == (0, "")
    services = json.loads(done.stdout)["services"]
    assert services.keys() == {"perdure-1", "perdure-2", "postgres", "jaeger"}
    assert {port["host_ip"] for each in services.values() for port in each.get("ports", ())} == {"127.0.0.1"}
    for name in ("perdure-1", "perdure-2"):
        replica = services[name]
        for variable, value in replica["environment"].items():
            monkeypatch.setenv(variable, value)
        [folder] = [each["source"] for each in replica["volumes"] if each["target"] == "/etc/perdure"]
        server = load_config(Path(folder, "perdure.toml")).server
        assert replica["hostname"] == name
        assert [server.listen, server.web] == [f"0.0.0.0:{port['target']}" for port in replica["ports"]]
        assert server.public_url == f"http://localhost:{services['perdure-1']['ports'][1]['published']}"
        assert int(replica["stop_grace_period"].removesuffix("s")) >= server.drain_s + 5
        assert find_destinations(server) == Destinations("http/protobuf", "", server.metrics)
        assert Path(replica["build"]["context"], replica["build"]["dockerfile"]).is_file()


def test_the_compose_worker_has_only_its_own_token_and_runs_a_call(
    program, start_daemon, model_server, tmp_path
):
    folder = shutil.copytree(DEPLOY / "compose", tmp_path / "compose")
    agent = tomllib.loads((folder / "config/perdure.toml").read_text())["agents"]["support"]
    daemon = start_daemon(agent_table(model_server, tools=agent["tools"]))
    token = daemon.cli("token", "create", "billing", "--role", "work", "--pool", "billing").stdout.strip()
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in SECRETS.items()))
    (folder / "worker/.env").write_text(f"PERDURE_TOKEN={token}\n")
    config = [program("docker-compose", "docker-compose"), "--profile=worker", "config", "--format=json"]
    printed = subprocess.check_output(config, cwd=folder, env={"HOME": str(tmp_path)})
    service = json.loads(printed)["services"]["worker"]
    assert service["environment"] == {
        "PERDURE_SERVER": "perdure-1:7437,perdure-2:7437",
        "PERDURE_TOKEN": token,
    }
    [mounted] = [each["source"] for each in service["volumes"] if each["target"] == "/etc/perdure"]
    model_server.script(Call(*agent["ask"], {"order": 7, "amount": 5.5}), "It is refunded.")

    command, env = [*PERDURE, *service["command"]], daemon.env | {"PERDURE_TOKEN": token}
    with subprocess.Popen(command, cwd=mounted, env=env, stderr=subprocess.PIPE, text=True) as worker:
        try:
            assert worker.stderr.readline() == "Serving refund to the pool billing.\n"
            daemon.cli("run", "Refund order 7.")
        finally:
            worker.kill()

    assert model_server.requests[-1].tool_results[0].content == "Refunded 5.5 on order 7."


def test_what_the_dockerfile_copies_builds_the_whole_package(tmp_path):
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    sent = re.findall(r"^!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.M)
    copied = [
        path for line in re.findall(r"^COPY (?!--)(.+)", dockerfile, re.M) for path in line.split()[:-1]
    ]
    assert set(copied) == set(sent)
    for path in copied:
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, tmp_path / path)

    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)

    [wheel] = (tmp_path / "dist").glob("*.whl")
    packaged = {
        name.split("/")[1] for name in zipfile.ZipFile(wheel).namelist() if name.startswith("perdure/")
    }
    assert packaged == {path.parent.name for path in ROOT.glob("[a-z]*/perdure/*/__init__.py")}
    assert re.findall(r"^USER (\d+)", dockerfile, re.M) == ["10001"]
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"appVersion: {version}\n" in (DEPLOY / "helm/perdure/Chart.yaml").read_text()


def test_the_systemd_unit_passes_verify(tmp_path):
    if not shutil.which("systemd-analyze"):
        debian.install("systemd")
    unit = (DEPLOY / "perdure.service").read_text()
    (tmp_path / "perdure.service").write_text(unit.replace("/opt/perdure", sys.prefix))

    done = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "perdure.service"], capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert "perdure.service" not in done.stderr  # A key that it does not know is only a warning.
    assert int(re.search(r"^TimeoutStopSec=(\d+)", unit, re.M)[1]) >= ServerConfig().drain_s + 5
