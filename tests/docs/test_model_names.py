"""Every OpenAI or Anthropic model that the project names is one that the installed SDK still offers."""

import inspect
import re
import typing
from pathlib import Path

from anthropic.resources.messages.messages import DEPRECATED_MODELS
from anthropic.types import Model
from openai.types.shared import chat_model

ROOT = Path(__file__).parents[2]
PLACES = (
    "docs",
    "examples",
    "deploy",
    "kernel",
    "server",
    "clients/perdure",
    "clients/typescript/src",
    "proto",
)
SUFFIXES = (".md", ".toml", ".py", ".yaml", ".ts", ".html", ".proto")
NAME = re.compile(r"(?<![\w^|(/-])(?:gpt-\d|claude-[a-z]+-\d)[\w.-]*(?<![.-])")


def current_models():
    # OpenAI's SDK lists its deprecated names in a docstring after the type.
    _, heading, deprecated = inspect.getsource(chat_model).partition("Deprecated values")
    assert heading
    openai = set(typing.get_args(chat_model.ChatModel)) - set(re.findall(r'"([^"\s]+)"', deprecated))
    return openai | set(typing.get_args(typing.get_args(Model)[0])) - DEPRECATED_MODELS.keys()


def test_models_that_are_shut_down_or_dropped_do_not_count_as_current():
    assert not current_models() & {"gpt-5", "gpt-5-mini", "claude-sonnet-4-5"}


def test_no_example_names_a_model_that_its_sdk_drops_or_deprecates():
    files = [*ROOT.glob("*.md"), *(path for place in PLACES for path in (ROOT / place).rglob("*"))]
    named = {
        (name, str(path.relative_to(ROOT)))
        for path in files
        if path.suffix in SUFFIXES
        for name in NAME.findall(path.read_text())
    }
    current = current_models()
    assert len(named) > 10
    assert sorted(each for each in named if each[0] not in current) == []
