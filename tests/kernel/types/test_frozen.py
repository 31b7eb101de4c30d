import dataclasses
import inspect
import pickle

import pytest

from perdure.kernel.events import ToolResult
from perdure.kernel.types.frozen import frozen
from perdure.kernel.types.messages import TextBlock


def test_a_quick_frozen_dataclass_is_like_any_other():
    result = ToolResult("call00001", "lookup", "found", seq=3)

    assert pickle.loads(pickle.dumps(result)) == result == dataclasses.replace(result)
    assert inspect.signature(ToolResult).parameters["seq"].kind is inspect.Parameter.KEYWORD_ONLY
    assert TextBlock("\ud800").text == "\ufffd"
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.content = "changed"
    with pytest.raises(TypeError, match=r"ToolResult.__init__\(\) missing"):
        ToolResult()


def test_a_field_that_it_cannot_fill_is_refused():
    with pytest.raises(TypeError, match="plain argument"):

        @frozen
        class Basket:
            items: list = dataclasses.field(default_factory=list)
