"""`perdure init`."""

from pathlib import Path

from perdure.cli.display.output import note, say
from perdure.cli.failures import CommandError

_CONFIG = """\
# Python modules are looked up beside this file.

[agents.default]
model = "local"  # Fetched once and run on this machine. Or "openai:…", "anthropic:…", "ollama:…".
system = "You are a helpful assistant."
tools = ["shop:order_status", "shop:refund"]
ask = ["refund"]  # Each call waits for a person: see `perdure approvals`.
"""

_TOOLS = '''\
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
'''

_EVAL = '''\
"""Run it with `perdure eval run`, then look at the result with `perdure eval view`."""

from perdure.evals import Eval, define_eval


@define_eval
async def a_refund_waits_for_a_person(t: Eval) -> None:
    await t.send("Refund order 1002.")
    t.parked()

    turn = await t.approve("refund")
    t.called_tool("refund", input={"order": 1002}, status="completed")
    turn.message_includes("1002").at_least(1)  # Soft: a miss fails only under --strict.
'''


def init(folder: Path = Path(), /) -> None:
    """Write a starter config, tool and eval.

    Args:
        folder: Where to write them. By default, here. A file that exists is left as it is.
    """
    files = {"perdure.toml": _CONFIG, "shop.py": _TOOLS, "evals/starter.eval.py": _EVAL}
    for name, text in files.items():
        path = folder / name
        say(f"Wrote {path}" if _write_new(path, text) else f"Kept your {path}")
    where = "" if folder == Path() else f" in {folder}"
    note(f"\nStart the daemon{where} with `perdure serve`. Then, in another terminal, try:")
    note('  perdure run "Refund order 1002."\n  perdure eval run')


def _write_new(path: Path, text: str) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("x", encoding="utf-8") as file:
                file.write(text)
        except FileExistsError:
            return False
    except OSError as error:
        raise CommandError(
            f"Cannot write {path}: {error.strerror}. Name a folder that you can write to."
        ) from None
    return True
