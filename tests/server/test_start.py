"""What a daemon says as it starts."""


def test_it_gives_its_pid_and_warns_only_if_it_found_no_config(start_daemon):
    daemon = start_daemon("")
    assert daemon.logged("ready")[0]["pid"] == daemon.process.pid
    assert "no perdure.toml" not in daemon.output

    (daemon.folder / "perdure.toml").unlink()
    assert "there is no perdure.toml here" in daemon.restart().output
