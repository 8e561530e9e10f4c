"""Rewrites the marked parts of the performance page, its chart, and the benchmarks' README."""

import re

from benchmarks import ROOT
from benchmarks.reporting import chart, tables

DEFAULT_PATH = ROOT / "docs" / "performance.md"
README = ROOT / "benchmarks" / "README.md"
IN_THE_MANUAL = ("Beside other queues", "Workflows", "Streams and agents")
"""The sections that someone would choose or size a system by."""


def setup(results):
    versions = ", ".join(f"{name} {version}" for name, version in results.setup["versions"].items())
    return (
        f"- Hardware: {results.setup['hardware']}. A write with fsync takes"
        f" {results.setup['fsync_ms']} ms.\n"
        f"- Versions: {versions}."
    )


def write(results, far, path):
    picture = path.with_suffix(".svg")
    sections = tables.figures(results)
    main = [table for heading, table in sections.items() if heading in IN_THE_MANUAL]
    others = [table for heading, table in sections.items() if heading not in IN_THE_MANUAL]
    is_elsewhere = far.records and far.setup["hardware"] != results.setup["hardware"]
    far_figures = tables.far_figures(far) + (f"\n\n{setup(far)}" if is_elsewhere else "")
    fill(
        path,
        {
            "far": far_figures,
            "chart": f"![No-op jobs drained a second, by queue and database]({picture.name})",
            "figures": "\n\n".join(main),
            "setup": setup(results),
        },
    )
    picture.write_text(chart.draw(results))
    if path == DEFAULT_PATH:
        fill(
            README,
            {
                "figures": "\n\n".join(others),
                "side-by-side": tables.side_by_side(results),
                "peer-settings": tables.peer_settings(results),
            },
        )


def fill(path, parts):
    page = path.read_text()
    for name, content in parts.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        marked = re.search(f"{begin}.*?{end}", page, re.DOTALL)
        if marked is None:
            raise SystemExit(f"{path} has no place for the {name}: add {begin} and {end}")
        page = page.replace(marked[0], f"{begin}\n\n{content}\n\n{end}")
    path.write_text(page)
