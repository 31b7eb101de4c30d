"""One model call's usage as it is added to sums, where a provider's nonsense must not overflow or refund."""

TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
"""The fields of `Usage`, and the columns that add them up."""

_COUNT_MAX = 10**13


def counted_tokens(tokens: int) -> int:
    return min(max(tokens, 0), _COUNT_MAX)


def counted_nanousd(cost_usd: float | None) -> int | None:
    """`None` if the cost is unknown, negative or not a number."""
    return round(min(cost_usd * 1e9, _COUNT_MAX)) if cost_usd is not None and cost_usd >= 0 else None
