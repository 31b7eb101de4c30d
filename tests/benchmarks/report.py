"""The results as Markdown tables and a plot."""

import re
from html import escape
from statistics import median

from tests.benchmarks.figures import Comparison, Figure
from tests.benchmarks.stage import DAEMON, LIBRARY, PEERS, PLAIN_SQL, ROOT

PAGE, PLOT = ROOT / "docs" / "performance.md", ROOT / "docs" / "images" / "performance.svg"
ALL_RESULTS = ROOT / "tests" / "benchmarks" / "results.md"

HEADLINES = (
    "50 sessions, library: steps a second",
    "50 sessions, daemon: steps a second",
    "1 session, library: time a step",
    "1 session, daemon: time a step",
    "400 sessions streaming: p99 delay of a delta",
    "Most sessions streaming within that delay",
    "400 sessions streaming: the daemon's CPU",
    "Tracing on, 50 sessions, daemon: steps a second",
    "500 steps: stored, against the peer",
    "128,000-token prompt over HTTP, library: time a step",
    "128,000-token prompt over HTTP, daemon: time a step",
    "5,000 steps, daemon: last 50",
    "10,000 parked sessions: memory more than idle",
)

_STEADY_SHARE = 0.1
_GENERATED = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end of \2 -->)", re.DOTALL)
_CONTENDERS = [LIBRARY, DAEMON, *PEERS, PLAIN_SQL]
_COLOURS = {LIBRARY: "#1f6feb", DAEMON: "#1f6feb", PLAIN_SQL: "#d0d7de"}
_LABEL_PX, _PANEL_PX, _BAR_PX, _LINE_PX, _TOP_PX = 215, 330, 260, 26, 62


def write_docs(results, rows):
    for page in (PAGE, ALL_RESULTS):
        page.write_text(filled(page.read_text(), results, rows))
    PLOT.parent.mkdir(exist_ok=True)
    PLOT.write_text(plot([Comparison(**each) for each in results["steps"]["comparisons"][:2]]))


def filled(page, results, rows):
    """The page with its generated parts written from the results. `rows` names every row that there is."""
    parts = {
        "machine": measured_on(results),
        "headlines": headlines(results),
        "results": tables(results, rows),
    }
    return _GENERATED.sub(lambda marks: f"{marks[1]}{parts[marks[2]]}\n{marks[3]}", page)


def headlines(results):
    found = {each["name"]: (Figure(**each), row) for row in results.values() for each in row["figures"]}
    lines = []
    for name in HEADLINES:
        figure, row = found.get(name, (None, None))
        cells = (
            [_median(figure), _halves(figure), *_verdict(figure), row["date"]]
            if figure
            else ["not measured", *[""] * 4]
        )
        lines.append([name, *cells])
    comparisons = [Comparison(**each) for row in results.values() for each in row["comparisons"]]
    wins = [win for comparison in comparisons for win in _peer_wins(comparison)]
    return "\n\n".join(
        [
            _table(["measure", "median", "first and second half", "target", "", "measured"], lines),
            "Where a peer wins:\n\n" + "\n".join(wins) if wins else "No peer has the best median in any row.",
        ]
    )


def measured_on(results):
    first, *others = _machines(results)
    return f"Measured on {first}{', unless a row of the full results says otherwise' if others else ''}."


def _machines(results):
    return list(dict.fromkeys(row["machine"] for row in results.values()))


def tables(results, rows):
    machines, parts = _machines(results), [measured_on(results)]
    for name in rows:
        if (row := results.get(name)) is None:
            parts.append(f"### `{name}`\n\nIt has not been measured yet.")
            continue
        where = f", on {row['machine']}" if row["machine"] != machines[0] else ""
        parts.append(f"### `{name}`\n\nRun on {row['date']}{where}.")
        parts += [_figures_table([Figure(**each) for each in row["figures"]])]
        parts += (
            [_comparisons_table([Comparison(**each) for each in row["comparisons"]])]
            if row["comparisons"]
            else []
        )
    return "\n\n".join(parts)


def _figures_table(figures):
    rows = []
    for figure in figures:
        low, high = _number(min(figure.samples)), _number(max(figure.samples))
        rows.append(
            [figure.name, _median(figure), f"{low} to {high}" if low != high else "", *_verdict(figure)]
        )
    return _table(["measure", "median", "range", "target", ""], rows)


def _median(figure):
    return f"{_number(median(figure.samples))} {figure.unit}".strip()


def _halves(figure):
    if not figure.halves:
        return "one sample"
    first, second = figure.halves
    is_steady = abs(first - second) <= _STEADY_SHARE * abs(median(figure.samples))
    return f"{_number(first)} and {_number(second)}{'' if is_steady else ', unsteady'}"


def _verdict(figure):
    if not figure.target:
        return "", ""
    return f"{figure.target[0]} {figure.target[1]:g}", "met" if figure.met else "**missed**"


def _comparisons_table(comparisons):
    """The medians. The longer of the two lists, contenders or measures, goes down the page."""
    present = dict.fromkeys(name for each in comparisons for name in each.samples)
    names = [name for name in dict.fromkeys([*_CONTENDERS, *present]) if name in present]
    cells = [["", *(f"{each.name} ({each.unit})" for each in comparisons)]]
    for name in names:
        cells.append(
            [
                name,
                *(
                    _number(median(each.samples[name])) if name in each.samples else ""
                    for each in comparisons
                ),
            ]
        )
    head, *rows = cells if len(comparisons) <= max(len(names), 4) else zip(*cells, strict=True)
    return _table(head, rows)


def _peer_wins(comparison):
    if not (peers := [peer for peer in PEERS if peer in comparison.samples]):
        return
    best = comparison.best_of(peers)
    ours = [name for name in (LIBRARY, DAEMON) if name in comparison.samples]
    if beaten := [name for name in ours if comparison.best_of([name, best]) == best]:
        medians = {name: _number(median(samples)) for name, samples in comparison.samples.items()}
        losers = " and ".join(f"the {name} {medians[name]}" for name in beaten)
        yield f"- {comparison.name} ({comparison.unit}): {best} has {medians[best]}, {losers}."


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
