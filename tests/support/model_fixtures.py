"""The scripted model server, as a fixture."""

import pytest

from tests.support.model_server import ScriptedModel


@pytest.fixture
def model_server():
    """A running `ScriptedModel` with an empty script. Any of its `problems` fails the test."""
    with ScriptedModel() as model:
        yield model
    assert not model.problems
