"""Inject faults into real workers and databases, and check that every promise was kept."""

import argparse
import asyncio
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos import network
from tests.chaos.report import print_table, print_verdict
from tests.chaos.run import Plan, run
from tests.chaos.sites import SITES, WITH_HOSTS


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--database", choices=WITH_HOSTS, help="default: sqlite, then postgres")
    parser.add_argument("--released", action="store_true", help="deploy over the release")
    parser.add_argument("--jobs", type=positive, default=100_000, help="at least this many")
    parser.add_argument("--faults", type=positive, default=100, help="at least this many")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lease", type=positive, default=2, help="raise it on a busy machine")
    options = parser.parse_args()
    if options.database == "hosts":
        try:
            network.enter_own_namespace()
        except network.NoNamespaces as error:
            return f"NOT RUN: {error}"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that disks are unmounted
    results = []
    for database in [options.database] if options.database else SITES:
        folder = Path(tempfile.mkdtemp(prefix="queue-runtime-chaos-"))
        print(f"Running on {database}. If it fails, its logs stay in {folder}", file=sys.stderr)
        plan = Plan(
            database,
            options.jobs,
            options.faults,
            options.seed,
            options.lease,
            released=options.released,
        )
        results.append(result := asyncio.run(run(plan, folder)))
        if not result.problems:
            shutil.rmtree(folder)
    print_table({result.version: result.figures for result in results})
    return print_verdict({result.version: result.problems for result in results})


sys.exit(main())
