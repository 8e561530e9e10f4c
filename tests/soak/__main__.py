"""Run a steady mixed load with pruning, and fail unless every gauge levels off."""

import argparse
import asyncio
import sys

from tests.chaos.report import print_table, print_verdict
from tests.chaos.sites import SITES
from tests.soak.gauges import GAUGES
from tests.soak.run import soak


def column(result):
    figures = {"Jobs": f"{result.jobs:,}", "Cores used, without the server": f"{result.cores:.2f}"}
    for gauge in GAUGES if result.samples else ():
        digits = 1 if "MB" in gauge.name else 0
        figures[gauge.name] = " → ".join(f"{v:,.{digits}f}" for v in gauge.thirds(result.samples))
    return figures


async def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--database", choices=SITES, help="default: both, at the same time")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=float, default=30, help="jobs a second on each database")
    options = parser.parse_args()
    databases = [options.database] if options.database else SITES
    print(f"Soaking for {options.minutes:g} minutes...", file=sys.stderr)
    results = await asyncio.gather(
        *(soak(database, options.minutes * 60, options.rate) for database in databases)
    )
    print_table({result.version: column(result) for result in results})
    return print_verdict({result.version: result.problems for result in results})


sys.exit(asyncio.run(main()))
