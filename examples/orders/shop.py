"""An order that takes days. Each effect on the world is one line in `ledger.jsonl`."""

import json
from datetime import timedelta
from pathlib import Path

from perdure.kernel import ToolContext, ToolError, WaitTimeoutError, define_tool

LEDGER = Path(__file__).with_name("ledger.jsonl")
PRICES_CENTS = {"mug": 1200, "kettle": 8900}
OPTIONS = ["ship", "refund"]


@define_tool(resumable=True, ask_if_unknown=True)
async def order(item: str, ctx: ToolContext) -> str:
    """Charge for an item, have it approved and shipped, and ask the customer for a rating."""
    if item not in PRICES_CENTS:
        raise ToolError(f"We sell only these: {', '.join(PRICES_CENTS)}.")
    charge = await ctx.step("charge", charge_card, PRICES_CENTS[item])

    if not await should_ship(item, ctx):
        await ctx.step("refund", write, "refund", charge=charge)
        return "The order was not approved, and has been refunded."

    shipped = await ctx.callback("shipped")
    await ctx.step("book courier", write, "book", item=item, callback_url=shipped.url)
    try:
        parcel = await shipped.wait(timeout_s=timedelta(days=7))
    except WaitTimeoutError:
        await ctx.step("refund", write, "refund", charge=charge)
        return "The courier never came, so the order has been refunded."

    await ctx.sleep("let it arrive", timedelta(days=3))
    await ctx.step("follow up", write, "email", text=f"How is your {item}?")
    try:
        stars = await ctx.wait_for("rated", timeout_s=timedelta(days=14))
    except WaitTimeoutError:
        return f"Shipped as {parcel}. The customer gave no rating."
    return f"Shipped as {parcel}. The customer gave it {stars} stars."


async def should_ship(item: str, ctx: ToolContext) -> bool:
    """A person may answer with any text, so ask until it is one of the options."""
    answer, asked = "", 0
    while answer not in OPTIONS:
        asked += 1
        try:
            answer = await ctx.ask(f"The {item} is paid for. Ship it?", OPTIONS, key=f"ship {asked}")
        except ToolError:  # They declined to answer.
            return False
    return answer == "ship"


def charge_card(cents: int) -> str:
    write("charge", cents=cents)
    return f"charge-{len(LEDGER.read_text().splitlines())}"


def write(effect: str, **details: object) -> None:
    with LEDGER.open("a") as ledger:
        print(json.dumps({"effect": effect, **details}), file=ledger)
