"""python -m tests.surroundings [NAME ...] [-- PYTEST ARGUMENT ...]"""

import argparse
import os
import sys

from tests.support.databases import CITUS_URL
from tests.surroundings import runner
from tests.surroundings.catalog import BEHAVIOUR, RUNS
from tests.surroundings.installs import ROOT, Missing

_SEEN = ("python", "loop", "sqlite", "postgres", "pooler")
_COUNTED = ("passed", "failed", "skipped")


def main(argv):
    split = argv.index("--") if "--" in argv else len(argv)
    pytest_args = argv[split + 1 :]
    parser = argparse.ArgumentParser(
        prog="python -m tests.surroundings",
        description="Run the behaviour suite in other surroundings.",
        epilog="Arguments after -- go to pytest. Paths among them replace the suite.",
    )
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(RUNS)} (default: all)")
    parser.add_argument("--prepare", action="store_true", help="only install what the runs need")
    options = parser.parse_args(argv[:split])
    if unknown := set(options.names) - RUNS.keys():
        parser.error(f"no run is named {min(unknown)!r}; choose from {', '.join(RUNS)}")
    if not any((ROOT / arg.partition("::")[0]).exists() and "/" in arg for arg in pytest_args):
        pytest_args += BEHAVIOUR

    chosen = {name: RUNS[name] for name in options.names or RUNS}
    if "citus" in chosen and CITUS_URL not in os.environ:
        del chosen["citus"]
        print(f"NOT RUN: citus needs a coordinator's URL in {CITUS_URL}")
    reports = {}
    try:
        for wanted in chosen.values():
            runner.prepare(wanted)
        if options.prepare:
            return 0
        for name, wanted in chosen.items():
            print(f"\n=== {name} ===", flush=True)
            reports[name] = runner.run(wanted, pytest_args)
    except Missing as error:
        return str(error)
    _summarise(reports)
    return int(any(report.problems for report in reports.values()))


def _summarise(reports):
    table = [("run", *_SEEN, *_COUNTED, "seconds")]
    for name, (seen, tests, seconds, _) in reports.items():
        shown = seen | {"sqlite": "-"} if RUNS[name].pooler or RUNS[name].citus else seen
        counts = (str(tests[verdict]) for verdict in _COUNTED)
        table.append((name, *(shown.get(part, "-") for part in _SEEN), *counts, f"{seconds:.0f}"))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    print()
    for row in table:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    for name, report in reports.items():
        for problem in report.problems:
            print(f"FAILED {name}: {problem}")


sys.exit(main(sys.argv[1:]))
