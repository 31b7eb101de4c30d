"""A small shop in SQLite, and the tools with which an agent helps one customer."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from perdure.kernel import ToolContext, ToolError, define_tool

DATABASE = Path(__file__).with_name("shop.db")
SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer TEXT, item TEXT, paid_cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id INT, amount_cents INT, paid_to TEXT);
INSERT OR IGNORE INTO orders VALUES (1001, 'ann', 'kettle', 8900), (1002, 'ann', 'mug', 1200),
    (1003, 'bob', 'lamp', 4500);
"""


@define_tool(retry_safe=True)
def my_orders(ctx: ToolContext) -> list[dict[str, Any]]:
    """List this customer's orders, what they paid, and how much of that has been refunded."""
    with transaction() as shop:
        return orders_of(shop, customer_of(ctx))


# Safe to repeat after a crash, because a second attempt has the same key and so pays nothing.
@define_tool(retry_safe=True)
def refund(ctx: ToolContext, customer: str, order_id: int, amount_cents: Annotated[int, Field(gt=0)]) -> str:
    """Pay money back for one of this customer's orders."""
    # The storefront sets the context. A conversation that a customer opens without it has none.
    paid_to = ctx.context.get("refund_to", "store credit")
    with transaction() as shop:
        if not shop.execute("SELECT 1 FROM refunds WHERE key = ?", [ctx.idempotency_key]).fetchone():
            order = next((it for it in orders_of(shop, customer_of(ctx)) if it["id"] == order_id), None)
            if order is None:
                raise ToolError(f"{customer} has no order {order_id}.")
            if amount_cents > (left := order["paid_cents"] - order["refunded_cents"]):
                raise ToolError(f"Only {left} cents of order {order_id} are left to refund.")
            row = [ctx.idempotency_key, order_id, amount_cents, paid_to]
            shop.execute("INSERT INTO refunds VALUES (?, ?, ?, ?)", row)
    return f"Refunded {amount_cents} cents of order {order_id} to {paid_to}."


def customer_of(ctx: ToolContext) -> str:
    """The daemon has verified this, and the model has no say in it."""
    if ctx.user is None:
        raise ToolError("This conversation is not with a customer.")
    return ctx.user.id


def orders_of(shop: sqlite3.Connection, customer: str) -> list[dict[str, Any]]:
    refunded = "SELECT coalesce(sum(amount_cents), 0) FROM refunds WHERE order_id = orders.id"
    query = f"SELECT *, ({refunded}) AS refunded_cents FROM orders WHERE customer = ?"
    return [dict(row) for row in shop.execute(query, [customer])]


@contextlib.contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(DATABASE)) as shop, shop:
        shop.row_factory = sqlite3.Row
        shop.executescript(SCHEMA)
        shop.execute("BEGIN IMMEDIATE")
        yield shop
