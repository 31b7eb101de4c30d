"""The fuzz targets still run, and hold for their seeds, among which is every input that once broke them."""

import importlib

import pytest

from perdure.kernel.codecs.json_protocol import json_codec
from perdure.kernel.permissions.shell_syntax import Reading
from tests.fuzz import codecs, shell
from tests.fuzz.run import TARGETS, text_of


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_holds_for_its_seeds_and_tokens(name):
    target = importlib.import_module(f"tests.fuzz.{name}")
    assert text_of(b"a\x80", target.TOKENS) == "a" + target.TOKENS[0]
    for text in (*target.SEEDS, *target.TOKENS):
        target.check(text)


def test_the_shell_target_notices_a_splitter_that_misses_a_command(monkeypatch):
    monkeypatch.setattr(shell, "read_command", lambda text: Reading(text.split(";")))
    shell.check("echo 'a && rm'")
    with pytest.raises(AssertionError, match="the rules see"):
        shell.check("echo a && rm")


def test_bash_runs_nothing_that_it_is_given_to_judge(tmp_path):
    assert shell._parsed_by_bash(f"set +n\n>{tmp_path}/a; echo $(>{tmp_path}/b) `>{tmp_path}/c`")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_reasoning_that_leaves_a_string_open_does_not_cost_the_call_after_it(opening):
    reply = opening + 'Perhaps {"a": "b</think>{"type":"tool_calls","calls":[{"name":"note","input":{}}]}'
    assert codecs._calls(json_codec(), reply) == [("note", {})]
