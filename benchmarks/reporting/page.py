"""Rewrites the marked parts of the performance page, and the chart beside it."""

import re

from benchmarks import ROOT
from benchmarks.reporting import chart, tables

DEFAULT_PATH = ROOT / "docs" / "performance.md"


def setup(results):
    versions = ", ".join(f"{name} {version}" for name, version in results.setup["versions"].items())
    return (
        f"- Hardware: {results.setup['hardware']}. A write with fsync takes"
        f" {results.setup['fsync_ms']} ms.\n"
        f"- Versions: {versions}."
    )


def write(results, far, path):
    picture = path.with_suffix(".svg")
    parts = {
        "far": f"{tables.far_figures(far)}\n\n{setup(far)}" if far.records else "",
        "chart": f"![No-op jobs drained a second, by queue and database]({picture.name})",
        "figures": tables.figures(results),
        "side-by-side": tables.side_by_side(results),
        "peer-settings": tables.peer_settings(results),
        "setup": setup(results),
    }
    page = path.read_text()
    for name, content in parts.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        marked = re.search(f"{begin}.*?{end}", page, re.DOTALL)
        if marked is None:
            raise SystemExit(f"{path} has no place for the {name}: add {begin} and {end}")
        page = page.replace(marked[0], f"{begin}\n\n{content}\n\n{end}")
    path.write_text(page)
    picture.write_text(chart.draw(results))
