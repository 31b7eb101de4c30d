"""Evals: any session as niceeval result files, a runner with pass@k, and a session as a regression test."""

from perdure.evals.comparison.changes import Change, Comparison, compare_runs
from perdure.evals.definitions import Experiment, define_eval
from perdure.evals.diff import Diff
from perdure.evals.errors import EvalError
from perdure.evals.eval import Eval
from perdure.evals.matchers import (
    Matcher,
    command_succeeded,
    equals,
    excludes,
    includes,
    is_defined,
    is_false,
    is_true,
    make_assertion,
    matches,
    satisfies,
    similarity,
)
from perdure.evals.recorder import follow_runs, record_sessions
from perdure.evals.replay.capture import capture_session
from perdure.evals.results import Assertion
from perdure.evals.scope import Turn

__all__ = [
    "Assertion",
    "Change",
    "Comparison",
    "Diff",
    "Eval",
    "EvalError",
    "Experiment",
    "Matcher",
    "Turn",
    "capture_session",
    "command_succeeded",
    "compare_runs",
    "define_eval",
    "equals",
    "excludes",
    "follow_runs",
    "includes",
    "is_defined",
    "is_false",
    "is_true",
    "make_assertion",
    "matches",
    "record_sessions",
    "satisfies",
    "similarity",
]
