from perdure.evals import Eval, define_eval


@define_eval(timeout_s=0.001)
async def deadline(t: Eval) -> None:
    """Errors, as no agent answers within a millisecond."""
    await t.send("What is the status of order 1001?")

    t.succeeded()
