"""Added to the workspace only once the agent has finished."""

import json
from pathlib import Path

from slugs import slugify


def test_punctuation_goes():
    assert slugify("Hello, World!") == "hello-world"


def test_the_agent_read_the_file():
    observed = json.loads(Path("__niceeval__/results.json").read_text())["o11y"]
    assert "slugs.py" in observed["filesRead"]
