"""The eval that `perdure init` writes."""

STARTER_EVAL = '''\
"""Run it with `perdure eval run`, then look at the result with `perdure eval view`."""

from perdure.evals import Eval, define_eval, includes


@define_eval
async def knows_a_capital(t: Eval) -> None:
    turn = await t.send("What is the capital of France?")
    t.succeeded()
    t.check(turn.message, includes("Paris")).at_least(1)  # Soft: a miss fails only under --strict.
'''
