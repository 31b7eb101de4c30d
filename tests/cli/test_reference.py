"""The reference, the help, completion, and files that `init` must not touch."""

import re
import subprocess
from pathlib import Path

from perdure.cli.app import COMMANDS
from tests.upgrades.interface import commands

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/cli.md").read_text()
USAGES = re.findall(r"^\| `perdure ([a-z ]*[a-z])\b(.*?)` \|", REFERENCE, re.MULTILINE)


def test_the_reference_has_every_command_with_exactly_its_arguments():
    in_code = {}
    for path, command in commands():
        arguments = [
            it for it in command.assemble_argument_collection() if it.name != "*"
        ]  # A group of flags.
        options = {argument.name for argument in arguments if not argument.is_positional_only()}
        in_code[path] = (len(arguments) - len(options), options)

    in_reference = {
        path: (len(re.split(r"\[?--", rest)[0].split()), set(re.findall(r"--[a-z-]+", rest)))
        for path, rest in USAGES
    }
    assert in_reference == in_code


def test_the_reference_names_every_variable_that_the_client_reads():
    source = "".join(map(Path.read_text, ROOT.glob("clients/perdure/client/*.py")))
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


def test_init_writes_the_example_suites_tools_and_never_overwrites(offline_perdure, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "perdure.toml").write_text("mine")

    assert "Kept your perdure.toml" in offline_perdure("init").out
    assert (tmp_path / "perdure.toml").read_text() == "mine"
    assert (tmp_path / "shop.py").read_text() == (ROOT / "examples/evals/shop.py").read_text()
    assert "Cannot write" in offline_perdure("init", "perdure.toml", status=1).err
