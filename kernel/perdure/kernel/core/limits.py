"""The bounds of a session."""

from dataclasses import dataclass

QUEUED_INPUTS_MAX = 100
QUEUED_BYTES_MAX = 32_000_000
SMALL_INPUT_BYTES = 10_000
"""An input of this size is queued whatever is there, so that large ones cannot shut out a correction."""
RESULT_CHARS_MAX = 32_000_000
"""For one turn's results together, as they may share a commit, and encoding it holds up every session."""
RESULT_CHARS_KEPT = 100_000
"""Each result keeps this much, however large the others are."""
LATE_RESULT_CHARS_MAX = 100_000
STEPS_MAX = 10_000
"""For one call, with its waits. Their results together may have `RESULT_CHARS_MAX`."""
STEP_CHARS_MAX = 1_000_000
NAME_CHARS_MAX = 200
WAIT_S_MAX = 10 * 366 * 86_400
SIGNAL_BYTES_MAX = 64 * 1024
SIGNALS_PER_TOPIC_MAX = 100
SIGNALS_MAX = 1_000
SIGNALS_CHARS_MAX = 8_000_000
"""These two do not bind a signal that something waits for, so that stray ones cannot shut it out."""
SCORE_MAX = 1_000
COMMENT_CHARS_MAX = 4_000
CANCEL_GRACE_S = 2.0
"""How long a cancelled job may take to clean up before the session goes on without it."""
AFTER_AGENT_TIMEOUT_S = 300.0
"""An abort does not stop an `after_agent` hook, so this must."""


@dataclass(frozen=True, slots=True)
class Limits:
    """The part of an agent that `decide` reads."""

    max_turns: int = 50
    max_parallel_tools: int = 10
    max_tokens: int | None = None
    max_cost_usd: float | None = None
    wraps_up: bool = False  # Whether there are `after_agent` hooks.
    handled_requests: frozenset[str] = frozenset()  # The types of request answered in this process.
    asks_one_at_a_time: bool = False  # So that a handler's prompts in a terminal do not overlap.
    is_typed: bool = False  # Whether an answer must fit a schema.
