"""A small shop in SQLite, and the tools that an agent works it with."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field

from perdure.kernel import ToolContext, ToolError, define_tool

DATABASE = Path(__file__).with_name("shop.db")
SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT, paid_cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id INT, amount_cents INT, reason TEXT);
INSERT OR IGNORE INTO orders VALUES (1001, 'mug', 1200), (1002, 'kettle', 8900), (1003, 'sofa', 120000);
"""


@define_tool(retry_safe=True)
def look_up_order(order_id: int) -> dict[str, object]:
    """Find what was ordered, what was paid, and how much of that has been refunded."""
    with transaction() as shop:
        return dict(find_order(shop, order_id))


# Safe to repeat after a crash, because a second attempt has the same key and so pays nothing.
@define_tool(retry_safe=True)
def refund(ctx: ToolContext, order_id: int, amount_cents: Annotated[int, Field(gt=0)], reason: str) -> str:
    """Pay money back to the customer of an order."""
    with transaction() as shop:
        if not shop.execute("SELECT 1 FROM refunds WHERE key = ?", [ctx.idempotency_key]).fetchone():
            order = find_order(shop, order_id)
            if amount_cents > (left := order["paid_cents"] - order["refunded_cents"]):
                raise ToolError(f"Only {left} cents of order {order_id} are left to refund.")
            row = [ctx.idempotency_key, order_id, amount_cents, reason]
            shop.execute("INSERT INTO refunds VALUES (?, ?, ?, ?)", row)
    return f"Refunded {amount_cents} cents of order {order_id}."


def find_order(shop: sqlite3.Connection, order_id: int) -> sqlite3.Row:
    refunded = "SELECT coalesce(sum(amount_cents), 0) FROM refunds WHERE order_id = orders.id"
    query = f"SELECT *, ({refunded}) AS refunded_cents FROM orders WHERE id = ?"
    if not (order := shop.execute(query, [order_id]).fetchone()):
        raise ToolError(f"There is no order {order_id}.")
    return order


@contextlib.contextmanager
def transaction() -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(DATABASE)) as shop, shop:
        shop.row_factory = sqlite3.Row
        shop.executescript(SCHEMA)
        shop.execute("BEGIN IMMEDIATE")
        yield shop
