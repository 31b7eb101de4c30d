"""What can go wrong with evals."""

from perdure.kernel import AgentError


class EvalError(AgentError):
    """An eval, a recording or a results folder cannot be used. The message gives the cause and the remedy."""
