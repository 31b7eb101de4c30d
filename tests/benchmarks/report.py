"""The results as Markdown tables and a plot."""

import re
from html import escape
from statistics import median

from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.stage import DAEMON, LIBRARY, PEERS, PLAIN_SQL, ROOT

PAGE, PLOT = ROOT / "docs" / "performance.md", ROOT / "docs" / "images" / "performance.svg"

_GENERATED = re.compile(r"(<!-- results -->\n).*(<!-- end of results -->)", re.DOTALL)
_CONTENDERS = [LIBRARY, DAEMON, *PEERS, PLAIN_SQL]
_COLOURS = {LIBRARY: "#1f6feb", DAEMON: "#1f6feb", PLAIN_SQL: "#d0d7de"}
_LABEL_PX, _PANEL_PX, _BAR_PX, _LINE_PX, _TOP_PX = 215, 330, 260, 26, 62


def write_docs(results):
    PAGE.write_text(
        _GENERATED.sub(lambda marks: f"{marks[1]}{tables(results)}\n{marks[2]}", PAGE.read_text())
    )
    PLOT.parent.mkdir(exist_ok=True)
    PLOT.write_text(plot([Comparison(**each) for each in results["steps"]["comparisons"][:2]]))


def tables(results):
    figures = [Figure(**each) for row in results.values() for each in row["figures"]]
    comparisons = [Comparison(**each) for row in results.values() for each in row["comparisons"]]
    runs = dict.fromkeys(f"{row['machine']}, on {row['date']}" for row in results.values())
    parts = [f"Measured on {'; and on '.join(runs)}.", _figures_table(figures)]
    parts += [_comparisons_table(comparisons[start : start + 5]) for start in range(0, len(comparisons), 5)]
    if wins := [win for comparison in comparisons for win in _peer_wins(comparison)]:
        parts.append("Where a peer wins:\n\n" + "\n".join(wins))
    return "\n\n".join(parts)


def _figures_table(figures):
    rows = []
    for figure in figures:
        low, high = _number(min(figure.samples)), _number(max(figure.samples))
        target = f"{figure.target[0]} {figure.target[1]:g}" if figure.target else ""
        verdict = target and ("met" if figure.met else "**missed**")
        value = f"{_number(median(figure.samples))} {figure.unit}".strip()
        rows.append([figure.name, value, f"{low} to {high}" if low != high else "", target, verdict])
    return _table(["measure", "median", "range", "target", ""], rows)


def _comparisons_table(comparisons):
    rows = [
        [name, *(_number(median(each.samples[name])) if name in each.samples else "" for each in comparisons)]
        for name in _CONTENDERS
        if any(name in each.samples for each in comparisons)
    ]
    return _table(["", *(f"{each.name} ({each.unit})" for each in comparisons)], rows)


def _peer_wins(comparison):
    for name in (LIBRARY, DAEMON):
        if name in comparison.samples:
            best = comparison.best_of([name, *(peer for peer in PEERS if peer in comparison.samples)])
            if best != name:
                yield f"- {comparison.name}: {best}, over the {name}."


def _table(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def plot(comparisons):
    """Horizontal bars at the medians, with whiskers over the range, one panel for each comparison."""
    names = [name for name in _CONTENDERS if name in comparisons[0].samples]
    width, height = _LABEL_PX + _PANEL_PX * len(comparisons), _TOP_PX + _LINE_PX * len(names) + 10
    shapes = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    for line, name in enumerate(names):
        shapes.append(_text(_LABEL_PX - 12, _TOP_PX + _LINE_PX * line + 14, name, 'text-anchor="end"'))
    for panel, comparison in enumerate(comparisons):
        left = _LABEL_PX + _PANEL_PX * panel
        scale = _BAR_PX / max(max(samples) for samples in comparison.samples.values())
        better = "more" if comparison.best == "highest" else "less"
        shapes.append(_text(left, 26, comparison.name, 'font-weight="bold" font-size="15"'))
        shapes.append(_text(left, 45, f"{comparison.unit}; {better} is better", 'fill="#57606a"'))
        for line, name in enumerate(names):
            samples, top = comparison.samples[name], _TOP_PX + _LINE_PX * line
            length, colour = median(samples) * scale, _COLOURS.get(name, "#8c959f")
            low, high = left + min(samples) * scale, left + max(samples) * scale
            shapes.append(f'<rect x="{left}" y="{top}" width="{length:.1f}" height="19" fill="{colour}"/>')
            shapes.append(f'<path d="M{low:.1f} {top + 9.5}H{high:.1f}" stroke="#1f2328"/>')
            shapes.append(_text(round(high + 6), top + 14, _number(median(samples))))
    frame = (
        f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}"'
    )
    return (
        f'<svg {frame} font-family="sans-serif" font-size="13" fill="#1f2328">\n'
        + "\n".join(shapes)
        + "\n</svg>\n"
    )


def _text(x, y, words, attributes=""):
    return f'<text x="{x}" y="{y}" {attributes}>{escape(words)}</text>'
