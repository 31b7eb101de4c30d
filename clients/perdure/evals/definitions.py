"""What an eval's or an experiment's file declares."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack, overload

from perdure.evals.datasets import read_cases
from perdure.evals.errors import EvalError
from perdure.evals.eval import Eval
from perdure.evals.trials import Definition
from perdure.kernel import User

_Function: TypeAlias = Callable[[Eval], Awaitable[None]] | Callable[[Eval, Any], Awaitable[None]]


class _Options(TypedDict, total=False):
    description: str
    agent: str
    model: str
    judge: str
    tags: Sequence[str]
    timeout_s: float
    workspace: Path | str
    tests: Path | str
    test_command: str
    dataset: Path | str
    user: User | str
    context: Mapping[str, Any]


@overload
def define_eval(function: _Function, /) -> Definition: ...
@overload
def define_eval(**options: Unpack[_Options]) -> Callable[[_Function], Definition]: ...
def define_eval(function: _Function | None = None, /, **options: Any) -> Any:
    """Make an eval of an async function that takes an `Eval`. A decorator, with or without options.

    `agent`, `model` and `judge` are names from the daemon's config. `workspace` is a folder whose files the
    session starts with. `tests` is a folder that joins them once the agent has finished, for `test_command`
    (by default pytest) to run. Both are relative to the eval's file. The description is the docstring.
    `user` and `context` are those of its session.

    With a `dataset`, a JSONL or CSV file that is also relative, the function is run for each row, which is
    its second argument. The row is a dict, or whatever type that argument is annotated with.
    """
    if unknown := options.keys() - _Options.__optional_keys__:
        known = ", ".join(_Options.__annotations__)
        raise EvalError(f"define_eval has no option {min(unknown)!r}. Its options are: {known}.")
    if function is None:
        return lambda function: define_eval(function, **options)
    if not inspect.iscoroutinefunction(function):
        raise EvalError("an eval is an async function: write `async def`")
    if not options.get("timeout_s", 1) > 0:
        raise EvalError("timeout_s must be more than 0")
    for name in options.keys() & {"workspace", "tests"}:
        options[name] = folder = (Path(inspect.getfile(function)).parent / options[name]).resolve()
        if not folder.is_dir():
            raise EvalError(f"its {name} folder, {folder}, does not exist")
    if "dataset" in options:
        file = Path(inspect.getfile(function)).parent / options.pop("dataset")
        options["cases"] = read_cases(file, _row_type(function))
    summary = (inspect.getdoc(function) or "").partition("\n")[0]
    return Definition(
        function, **{"description": summary, **options, "tags": _names(options.get("tags", ()))}
    )


def _row_type(function: _Function) -> Any:
    parameters = list(inspect.signature(function, eval_str=True).parameters.values())
    if len(parameters) < 2:
        raise EvalError(f"an eval with a dataset takes the row too: write `{function.__name__}(t, row)`")
    return Any if parameters[1].annotation is inspect.Parameter.empty else parameters[1].annotation


@dataclass(frozen=True, slots=True)
class Experiment:
    """Tries each of `evals` on each agent and each model, `runs` times.

    `evals` are ids, folders or patterns such as `refunds/*`. What is left out is as each eval has it.
    """

    evals: Sequence[str] = ()
    agents: Sequence[str] = ()
    models: Sequence[str] = ()
    runs: int = 1
    id: str = ""

    def __post_init__(self) -> None:
        for name in ("evals", "agents", "models"):
            object.__setattr__(self, name, _names(getattr(self, name)))
        if not (isinstance(self.runs, int) and self.runs >= 1):
            raise EvalError(f"runs must be a whole number, 1 or more, not {self.runs!r}")


def _names(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))
