from perdure.evals import Eval, define_eval


@define_eval
async def approval(t: Eval) -> None:
    """A refund waits for a person, and is paid once they approve."""
    await t.send("Refund order 1002.")
    t.parked()

    await t.approve("refund", where={"order": 1002})
    t.succeeded()
    t.called_tool("refund", status="completed", count=1)
    t.max_tokens(5_000)
