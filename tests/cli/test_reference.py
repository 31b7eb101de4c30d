"""The reference, the help, completion, and files that `init` must not touch."""

import re
import subprocess
from pathlib import Path

from perdure.cli.app import COMMANDS
from tests.upgrades.interface import commands

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs/cli.md").read_text()


def test_the_reference_names_exactly_the_commands_that_there_are():
    section = REFERENCE.partition("## Commands\n")[2]
    table, _, rest = section.partition("\n#")
    listed = set(re.findall(r"`([a-z]+)`", table) + re.findall(r"^`([a-z]+)` ", rest, re.MULTILINE))

    assert listed == {name for group in COMMANDS.values() for name, _, _ in group}


def test_help_describes_every_command_and_argument():
    undescribed = [path for path, command in commands() if not command.help]
    for path, command in commands():
        for argument in command.assemble_argument_collection(parse_docstring=True):
            is_explained = argument.parameter.help or argument.get_choices()
            if argument.name != "*" and not is_explained:  # "*" is a group of flags.
                undescribed.append(f"{path} {argument.name}")

    assert undescribed == []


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
