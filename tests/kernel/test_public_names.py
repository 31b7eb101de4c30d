"""What `perdure.kernel` exports, and what importing it costs."""

import ast
import dataclasses
import inspect
import itertools
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import perdure.kernel as kernel

PROMISED = """
    create_agent Agent RunResult define_tool to_tool_spec native_codec json_codec react_codec
    Middleware compose_model_call compose_tool_call run_lifecycle retry
    permission policy strict_policy compose_policies default_redactor
    compaction default_compactor reactive_compaction reactive_trim llm_compactor token_budget_compactor
    snip_pass micro_pass tool_result_budget_pass split_turns run_pipeline estimate_tokens memory_spill_store
    ContextEngine create_context_engine project_context
    Checkpointer memory_checkpointer fold_events store_events legacy_store_adapter memory_store
    SteerController create_background_tasks background_completion_message noop_sandbox
    fake_provider checkpointer_conformance provider_conformance
    AgentError ProviderError ToolError CodecError MaxTurnsError AbortError CheckpointConflictError
    ModelProvider ToolCallCodec Tool Compactor PermissionPolicy ApprovalHandler InputHandler Store Sandbox
    Message ContentBlock text_block AgentEvent BackgroundStatus BackgroundRunResult BackgroundCompletion
"""
NAMES = [*PROMISED.split(), *(member.__name__ for member in typing.get_args(kernel.AgentEvent))]


@pytest.fixture(scope="module")
def documented_values():
    """The names whose assignment is followed by a docstring, or that their module's docstring explains."""
    names = set()
    for path in Path(kernel.__file__).parent.rglob("*.py"):
        module = ast.parse(path.read_text())
        for node, after in itertools.pairwise(module.body):
            if isinstance(node, ast.AnnAssign) and (
                isinstance(after, ast.Expr) or node.target.id in (ast.get_docstring(module) or "")
            ):
                names.add(node.target.id)
    return names


def test_every_promised_name_is_exported_with_a_docstring_of_its_own(documented_values):
    def is_documented(name):
        value = getattr(kernel, name)
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            return name in documented_values
        made_up = dataclasses.is_dataclass(value) and value.__doc__.startswith(f"{value.__name__}(")
        return value.__doc__ and not made_up

    assert [name for name in NAMES if name not in kernel.__all__] == []
    assert [name for name in NAMES if not is_documented(name)] == []


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


def test_the_kernel_loads_no_server_or_model_library():
    loaded = run_python("from perdure.kernel import *; import sys; print(*sys.modules)").split()
    heavy = ("grpc", "google.protobuf", "asyncpg", "openai", "anthropic", "pydantic.", "pytest")
    assert [name for name in loaded if name.startswith(heavy)] == []
    assert [name for name in loaded if name.startswith("perdure.") and ".kernel" not in name] == []


def test_the_events_load_without_the_rest():
    loaded = run_python("import perdure.kernel.events, sys; print(*sys.modules)").split()
    assert [name for name in loaded if name.startswith(("pydantic", "asyncio", "perdure.kernel.core"))] == []


def test_no_module_hides_an_export_of_the_same_name():
    modules = {path.stem for path in Path(kernel.__file__).parent.iterdir()}
    assert not modules & set(kernel.__all__)


def test_a_name_that_is_not_there_is_an_ordinary_error():
    assert not hasattr(kernel, "nonsense") and "create_agent" in dir(kernel)
