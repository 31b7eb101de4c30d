"""The worker's tools. Put your own in their place."""


def refund(order: int, amount: float) -> str:
    """Pay a customer back."""
    return f"Refunded {amount} on order {order}."
