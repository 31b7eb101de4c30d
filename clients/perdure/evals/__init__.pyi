"""Every name that `perdure.evals` exports."""

from .comparison.changes import Change as Change, Comparison as Comparison, compare_runs as compare_runs
from .definitions import Experiment as Experiment, define_eval as define_eval
from .diff import Diff as Diff
from .errors import EvalError as EvalError
from .eval import Eval as Eval
from .matchers import (
    Matcher as Matcher,
    command_succeeded as command_succeeded,
    equals as equals,
    excludes as excludes,
    includes as includes,
    is_defined as is_defined,
    is_false as is_false,
    is_true as is_true,
    make_assertion as make_assertion,
    matches as matches,
    satisfies as satisfies,
    similarity as similarity,
)
from .recorder import follow_runs as follow_runs, record_sessions as record_sessions
from .replay.capture import capture_session as capture_session
from .results import Assertion as Assertion
from .scope import Turn as Turn
