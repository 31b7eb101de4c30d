from perdure.evals import Eval, define_eval


@define_eval
async def tone(t: Eval) -> None:
    """Is scored if a judge finds no apology, which fails the build only under --strict."""
    await t.send("Order 1002 never came, and I am upset.")

    t.no_failed_actions()
    t.judge.closed_qa("Does it apologise?").at_least(1)
