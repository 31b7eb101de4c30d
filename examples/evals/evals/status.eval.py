from perdure.evals import Eval, define_eval


@define_eval(tags=["quick"])
async def status(t: Eval) -> None:
    """Looks an order up, and says what it found."""
    await t.send("What is the status of order 1001?")

    t.succeeded()
    t.called_tool("order_status", input={"order": 1001}, count=1)
    t.not_called_tool("refund")
    t.message_includes("shipped").at_least(1)
