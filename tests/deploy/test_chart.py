"""The Helm chart, rendered by Helm and checked against Kubernetes's schemas. No cluster is involved."""

import os
import subprocess
from pathlib import Path

import grpc
import kubernetes_validate
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from perdure.server.config import load_config
from tests.support.daemon import PERDURE

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

CHART = Path(__file__).parents[2] / "deploy/helm/perdure"
PLAIN = {"insecure": True}
EVERYTHING = {
    "tlsSecretName": "certificate",
    "config": '[agents.support]\nmodel = "openai:gpt-5"\nsystem = """Say "hé" {{ .No }}\n  twice."""\n',
    "server": {"max_sessions": 2_000_000, "log_level": "debug", "listen_database": {"env": "DIRECT_URL"}},
    "files": {"shop.py": "def refund(amount: int) -> str:\n    return 'done'\n"},
    "env": {"OTEL_BSP_MAX_QUEUE_SIZE": 2_000_000, "DIRECT_URL": "postgresql://direct/perdure"},
    "drainSeconds": 120,
    "workspaces": {"size": "20Gi", "storageClass": "shared"},
    "sandbox": True,
    "podMonitor": True,
    "serviceAccountName": "agents",
    "podAnnotations": {"team": "refunds"},
}


@pytest.fixture
def helm(program, tmp_path):
    def run(values, *arguments):
        (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        command = [program("kubernetes-helm 4.*", "helm"), *arguments, CHART, "-f", tmp_path / "values.yaml"]
        return subprocess.run(command, capture_output=True, text=True, env={"HOME": str(tmp_path)})

    return run


def render(helm, values):
    done = helm(values, "template", "shop")
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout)}


@pytest.mark.parametrize("values", [PLAIN, EVERYTHING], ids=["plain", "everything"])
def test_the_chart_passes_lint_and_the_schemas(helm, values):
    linted = helm(values, "lint", "--strict")
    assert linted.returncode == 0, linted.stdout + linted.stderr

    made = render(helm, values)
    assert {"Deployment", "Service", "ConfigMap", "Job", "PodDisruptionBudget"} <= made.keys()
    for kind in made.keys() - {"PodMonitor"}:  # That one's schema is the Prometheus Operator's.
        for version in ("1.30", "1.37"):
            kubernetes_validate.validate(made[kind], version, strict=True)


@pytest.mark.parametrize("values", [PLAIN, EVERYTHING], ids=["plain", "everything"])
def test_the_daemon_reads_the_config_and_environment_that_a_pod_gets(helm, values, tmp_path, monkeypatch):
    made = render(helm, values)
    pod = made["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "secret").replace("$(POD_IP)", "10.1.2.3"))
    for name in ("tls.crt", "tls.key"):
        (tmp_path / name).touch()
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    for name, text in made["ConfigMap"]["data"].items():
        (tmp_path / name).write_text(text.replace(mounts.get("tls", "\0"), str(tmp_path)))

    config = load_config(tmp_path / "perdure.toml")

    server = config.server
    assert (server.advertise, server.database.get_secret_value()) == ("10.1.2.3:7437", "secret")
    ports = [f"0.0.0.0:{port['containerPort']}" for port in container["ports"]]
    assert [server.listen, server.web, server.metrics] == ports
    assert pod["terminationGracePeriodSeconds"] >= server.drain_s + 5
    assert mounts.keys() == {volume["name"] for volume in pod["volumes"]}
    if values is EVERYTHING:
        assert config.agents["support"].system == 'Say "hé" {{ .No }}\n  twice.'
        assert (server.max_sessions, server.drain_s, server.insecure) == (2_000_000, 120, False)
        assert {"name": "OTEL_BSP_MAX_QUEUE_SIZE", "value": "2000000"} in container["env"]
        assert (tmp_path / "shop.py").read_text() == values["files"]["shop.py"]


def test_the_migration_job_and_the_probes_work_on_a_real_daemon(helm, start_daemon, empty_url, postgres):
    made = render(helm, PLAIN)
    job, pod = (made[kind]["spec"]["template"] for kind in ("Job", "Deployment"))
    assert not made["Service"]["spec"]["selector"].items() <= job["metadata"]["labels"].items()

    command = [*PERDURE, *job["spec"]["containers"][0]["args"]]
    subprocess.run(command, env={**os.environ, "PERDURE_DATABASE_URL": empty_url}, check=True)
    assert postgres.query("select count(*) from perdure.sessions", url=empty_url)[0][0] == 0

    with grpc.insecure_channel(start_daemon("").address) as channel:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            request = health_pb2.HealthCheckRequest(
                service=pod["spec"]["containers"][0][probe]["grpc"]["service"]
            )
            answers = health_pb2_grpc.HealthStub(channel).Watch(request, timeout=60)
            assert any(answer.status == answer.SERVING for answer in answers)


def test_a_worker_pod_is_valid_lacks_the_daemons_secret_and_its_command_serves(helm, start_daemon, tmp_path):
    billing = {
        "tools": ["shop:refund"],
        "secretName": "billing",
        "files": EVERYTHING["files"],
        "env": {"N": 3},
    }
    workers = {"billing": billing, "mail": billing | {"caSecretName": "authority", "image": "mail:1"}}
    done = helm(EVERYTHING | {"workers": workers}, "template", "shop", "-s", "templates/workers.yaml")
    made = sorted(yaml.safe_load_all(done.stdout), key=lambda each: (each["metadata"]["name"], each["kind"]))
    assert [each["kind"] for each in made] == ["ConfigMap", "Deployment"] * 2, done.stderr
    for each in made:
        kubernetes_validate.validate(each, "1.30", strict=True)
    pod = made[1]["spec"]["template"]
    assert not render(helm, PLAIN)["Service"]["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert "PERDURE_DATABASE_URL" not in done.stdout and 'name: "perdure"' not in done.stdout

    (tmp_path / "shop.py").write_text(made[0]["data"]["shop.py"])
    command, env = [*PERDURE, *pod["spec"]["containers"][0]["args"]], start_daemon("").env
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as worker:
        greeting = worker.stderr.readline()
        worker.terminate()
        worker.communicate()
    assert (greeting, worker.returncode) == ("Serving refund to the pool billing.\n", 0)


@pytest.mark.parametrize(
    ("values", "words"), [({}, "Set tlsSecretName, or insecure=true"), (PLAIN | {"replica": 3}, "replica")]
)
def test_a_mistake_in_the_values_stops_the_install(helm, values, words):
    done = helm(values, "template", "shop")

    assert done.returncode != 0
    assert words in done.stderr
