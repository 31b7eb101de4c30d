"""The tools of the daemon in docs/api.md."""

from perdure.kernel import ToolContext


def refund(order: int, amount: int) -> str:
    """Refund an order."""
    return f"Refunded {amount} for order {order}."


async def report(ctx: ToolContext, month: str) -> str:
    """Write a month's report."""
    ctx.write("Adding up.\n")
    return f"The report for {month} is ready."
