"""Rates and scores as both the terminal and the viewer write them. Rounding never changes what they mean."""

from perdure.evals.noise import Tally


def percent(share: float | None) -> str:
    """Never rounds to all or nothing."""
    if share is None:
        return "–"
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def pass_at_k(tally: Tally) -> str:
    return f"pass@{tally.tried} = {tally.passed}/{tally.tried} ({percent(tally.rate)})"


def interval(tally: Tally) -> str:
    low, high = map(percent, tally.interval)
    return f"95% interval {low.removesuffix('%')}–{high}"


def against(score: float, threshold: float | None) -> str:
    """A score and its threshold, with as many digits as it takes to tell them apart."""
    other = threshold if threshold is not None else float(score > 0.5)
    digits = next((n for n in range(2, 17) if score == other or f"{score:.{n}f}" != f"{other:.{n}f}"), 17)
    return f"{score:.{digits}f}" + ("" if threshold is None else f", needs {threshold:.{digits}f}")
