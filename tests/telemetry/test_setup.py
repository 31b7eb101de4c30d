"""Where the daemon reports to, and what happens when that is nowhere, wrong or dead."""

import socket
import subprocess
import sys

import pytest

from perdure.machine import SetupError
from perdure.server.config import ServerConfig
from perdure.server.observability.telemetry import Destinations, find_destinations, start_telemetry
from tests.support.model_server import Call


async def test_a_collector_that_never_answers_holds_up_neither_runs_nor_shutdown(start_daemon, own_shop):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        options = own_shop.daemon_options()
        options["env"] |= {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "100000",  # Anything that waited for an export would never end.
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "1",
        }
        daemon = start_daemon(own_shop.config(), **options)
        name = own_shop.script(*[Call("deploy")] * 10, "Done.")

        async with daemon.client() as client:
            assert (await client.send(name)).text == "Done."

        assert daemon.stop() == 0
    assert 1 <= daemon.output.count("Queue full") < 5
    assert "Traceback" not in daemon.output


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (
            {"OTEL_EXPORTER_OTLP_COMPRESSION": "zip"},
            "Cannot start telemetry: .*OTEL_EXPORTER_OTLP_COMPRESSION",
        ),
        ({"OTEL_TRACES_EXPORTER": "none"}, "Cannot serve metrics on 127.0.0.1:.*in use"),
    ],
)
def test_what_the_sdk_cannot_start_with_is_one_line(monkeypatch, variables, words):
    given = {"OTEL_TRACES_EXPORTER": "otlp", "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", **variables}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for name, value in (given | {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://{address}"}).items():
            monkeypatch.setenv(name, value)

        with pytest.raises(SetupError, match=words), start_telemetry(ServerConfig(metrics=address)):
            pass


def test_with_nowhere_to_report_nothing_is_loaded():
    program = """if True:
        import sys
        from perdure.server import config, daemon
        with daemon.start_telemetry(config.ServerConfig()) as on:
            print(on.middleware, [m for m in sys.modules if "telemetry.sdk" in m or "prometheus" in m])
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "() []\n"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"EXPORTER_OTLP_ENDPOINT": "http://c"}, Destinations("http/protobuf", "http/protobuf")),
        (
            {"EXPORTER_OTLP_TRACES_ENDPOINT": "http://c", "EXPORTER_OTLP_PROTOCOL": "grpc"},
            Destinations("grpc"),
        ),
        ({"EXPORTER_OTLP_ENDPOINT": "http://c", "METRICS_EXPORTER": "none"}, Destinations("http/protobuf")),
        ({"EXPORTER_OTLP_ENDPOINT": "http://c", "SDK_DISABLED": "TRUE"}, Destinations()),
        ({"EXPORTER_OTLP_ENDPOINT": " ", "SERVICE_NAME": "shop"}, Destinations()),
        ({"METRICS_EXPORTER": "prometheus"}, Destinations(prometheus="localhost:9464")),
        ({"TRACES_EXPORTER": "zipkin"}, "OTEL_TRACES_EXPORTER names 'zipkin'"),
        ({"TRACES_EXPORTER": "otlp", "EXPORTER_OTLP_PROTOCOL": "http/json"}, "OTLP_PROTOCOL is 'http/json'"),
        ({"TRACES_EXPORTER": "otlp", "EXPORTER_OTLP_HEADERS": "key: abc"}, "HEADERS must have the form"),
    ],
)
def test_the_standard_variables_choose_where_to_report(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)

    if isinstance(expected, str):
        with pytest.raises(SetupError, match=expected):
            find_destinations(ServerConfig())
    else:
        assert find_destinations(ServerConfig()) == expected
