"""A typed function is a tool. The model reads its name, its docstring and its parameters."""

from perdure.kernel import ToolError

ORDERS = {1001: "shipped", 1002: "lost in the post"}


def order_status(order: int) -> str:
    """Look up what has become of an order."""
    if order not in ORDERS:
        raise ToolError(f"There is no order {order}.")
    return f"Order {order} is {ORDERS[order]}."


def refund(order: int) -> str:
    """Refund an order."""
    order_status(order)
    return f"Refunded order {order}."
