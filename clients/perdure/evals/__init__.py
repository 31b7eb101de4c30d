"""Evals: any session as niceeval result files, a runner with pass@k, and a session as a regression test."""

from perdure.evals.recorder import follow, record_sessions
from perdure.evals.starter import STARTER_EVAL

__all__ = ["STARTER_EVAL", "follow", "record_sessions"]
