"""The reference, the help, completion and the starter project."""

import re
import subprocess
from pathlib import Path

from perdure.cli.app import COMMANDS, build_app
from perdure.evals import STARTER_EVAL
from tests.support.model_server import Call, wait_for

REFERENCE = (Path(__file__).parents[2] / "docs/cli.md").read_text()
USAGES = re.findall(r"^\| `perdure ([a-z ]*[a-z])\b(.*?)` \|", REFERENCE, re.MULTILINE)


def commands_below(app, path):
    if app.default_command:
        yield path, app
    for name in app:
        if not name.startswith("-"):
            yield from commands_below(app[name], f"{path} {name}")


def test_the_reference_has_every_command_with_exactly_its_arguments():
    app, names = build_app(), [name for group in COMMANDS.values() for name, _, _ in group]
    described_elsewhere = {name for name, rest in USAGES if "…" in rest}
    in_code = {}
    for name in set(names) - described_elsewhere:
        for path, command in commands_below(app[name], name):
            arguments = command.assemble_argument_collection()
            options = {argument.name for argument in arguments if not argument.is_positional_only()}
            in_code[path] = (len(arguments) - len(options), options)

    in_reference = {
        path: (len(re.split(r"\[?--", rest)[0].split()), set(re.findall(r"--[a-z-]+", rest)))
        for path, rest in USAGES
        if path not in described_elsewhere
    }
    assert in_reference == in_code and described_elsewhere <= set(names)


def test_the_reference_names_every_variable_that_the_client_reads():
    source = (Path(__file__).parents[2] / "clients/perdure/client/discovery.py").read_text()
    assert all(f"`{name}`" in REFERENCE for name in re.findall(r"PERDURE_[A-Z_]*[A-Z]\b", source))


def test_help_lists_every_command_and_version_names_the_program(offline_perdure):
    listed = offline_perdure("--help").out.split()
    assert all(name in listed for group in COMMANDS.values() for name, _, _ in group)
    assert re.fullmatch(r"perdure \d\S+\n", offline_perdure("--version").out)


def test_bash_completes_commands_and_options(offline_perdure):
    script = offline_perdure("completion", "bash").out
    probe = 'COMP_WORDS=(perdure {}); COMP_CWORD={}; _perdure; echo "${{COMPREPLY[@]}}"\n'
    typed = probe.format("rew", 1) + probe.format("run --det", 2)

    completed = subprocess.run(["bash"], input=script + typed, capture_output=True, text=True)
    assert completed.stdout.split() == ["rewind", "--detach"]


def test_init_writes_a_project_that_runs(offline_perdure, tmp_path, start_daemon, model_server):
    offline_perdure("init", tmp_path / "new")
    config = (tmp_path / "new/perdure.toml").read_text()
    scripted = config.replace('model = "local"', f'base_url = "{model_server.base_url}"\nmodel = "openai:x"')
    assert scripted != config
    daemon = start_daemon(scripted, files={"shop_tools.py": (tmp_path / "new/shop_tools.py").read_text()})
    model_server.script(Call("order_status", {"order": 1002}), Call("refund", {"order": 1002}), "Refunded.")

    daemon.cli("run", "Refund order 1002.", "--detach")
    wait_for(lambda: "refund" in daemon.cli("approvals").stdout, "the refund to wait for a person")
    assert "lost in the post" in model_server.requests[1].tool_results[0].content
    assert [path.read_text() for path in (tmp_path / "new/evals").iterdir()] == [STARTER_EVAL]


def test_init_never_overwrites(offline_perdure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "perdure.toml").write_text("mine")

    assert "Kept your perdure.toml" in offline_perdure("init").out
    assert (tmp_path / "perdure.toml").read_text() == "mine" and (tmp_path / "shop_tools.py").exists()
    assert "Cannot write" in offline_perdure("init", "perdure.toml", status=1).err
