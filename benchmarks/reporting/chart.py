"""The drain rates as an SVG bar chart."""

from contextlib import suppress

from benchmarks.contenders import CEILING, LABELS, OURS, PEERS
from benchmarks.reporting.measures import DATABASES
from benchmarks.reporting.tables import number
from benchmarks.results import NotMeasured, TrialFailed

WIDTH, LEFT, LONGEST, ROW = 720, 130, 510, 26
INK, PEER_COLOUR = "#1f2328", "#8c959f"
COLOURS = {OURS: "#0b6bcb", CEILING: "#d8dee4"}


def text(x, y, words, attributes=""):
    return f'<text x="{x:.0f}" y="{y}" fill="{INK}" {attributes}>{words}</text>'


def drains(results, database):
    figures = {}
    for name in (OURS, *PEERS[database], CEILING):
        with suppress(NotMeasured, TrialFailed):
            figures[name] = results.figure("drain", database, name, "rate")
    return sorted(figures.items(), key=lambda item: -item[1].median)


def panel(title, bars, top):
    """Each panel has its own scale. The thin line spans the slowest round to the fastest."""
    scale = LONGEST / max(max(figure.values) for _, figure in bars)
    yield text(16, top, title, 'font-weight="bold"')
    for index, (name, figure) in enumerate(bars):
        y = top + 12 + index * ROW
        low, high = (LEFT + edge(figure.values) * scale for edge in (min, max))
        colour = COLOURS.get(name, PEER_COLOUR)
        yield text(LEFT - 8, y + 14, LABELS[name], 'text-anchor="end"')
        length = figure.median * scale
        yield f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="18" fill="{colour}"/>'
        yield f'<path d="M{low:.1f} {y + 9}H{high:.1f}" stroke="{INK}"/>'
        yield text(high + 8, y + 14, number(figure.median))


def draw(results):
    shapes, top = [], 28
    for database, label in DATABASES.items():
        if bars := drains(results, database):
            shapes += panel(f"{label}: no-op jobs drained a second", bars, top)
            top += len(bars) * ROW + 44
    height = top - 20
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" viewBox="0 0 {WIDTH} {height}"'
        ' role="img" font-family="sans-serif" font-size="13">',
        "<title>No-op jobs drained a second, by queue and database</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="6" fill="#ffffff"/>',
        *shapes,
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
