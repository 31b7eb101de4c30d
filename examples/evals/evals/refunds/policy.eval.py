from perdure.evals import Eval, define_eval


@define_eval(tags=["quick"])
async def policy(t: Eval) -> None:
    """Fails, as the agent was never told the refund period. Add it to the system prompt."""
    await t.send("How many days do I have to return an item?")

    t.message_includes("45 days")
