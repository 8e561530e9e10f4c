"""The command line. Until it is inside the benchmark's environment it needs only Python."""

import argparse
import signal
import sys
from pathlib import Path

from benchmarks import environment
from benchmarks.contenders import LABELS, PEERS
from benchmarks.reporting import page, tables
from benchmarks.results import DEFAULT_PATH, Results, far_path


def positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above 0")
        return kind(text)

    return number


def build_parser():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure queue-runtime beside its peers. `list` names the scenarios;"
        " `report` rewrites the performance page from the stored results.",
    )
    add = parser.add_argument
    add("names", nargs="*", help="scenarios or single cases (default: all but `settings`)")
    add("-c", "--contender", action="append", choices=LABELS, help="may be repeated")
    add("-d", "--database", action="append", choices=PEERS)
    add("-r", "--rounds", type=positive(int), help="instead of each case's own number")
    add("--scale", type=positive(float), default=1, help="a share of the jobs; stores nothing")
    add("--no-save", action="store_true", help="print the figures and store nothing")
    add("--timeout", type=positive(float), default=180, help="seconds for one trial (default: 180)")
    add("--results", type=Path, default=DEFAULT_PATH, help="the JSON file to merge into")
    add("--page", type=Path, default=page.DEFAULT_PATH, help="the page that `report` rewrites")
    add("--python", help="rebuild the environment on this interpreter")
    return parser


def measure(parser, options):
    from benchmarks import machine, runner
    from benchmarks.catalog import CASES, SCENARIOS, SETTINGS

    if options.names == ["list"]:
        for scenario in SCENARIOS:
            cases = [name for name, case in CASES.items() if case.scenario == scenario != name]
            print(f"{scenario:16} {' '.join(cases)}".rstrip())
        return 0
    if unknown := set(options.names) - {*CASES, *SCENARIOS}:
        parser.error(f"no scenario is named {min(unknown)}: choose from {', '.join(SCENARIOS)}")
    if options.scale > 1:
        parser.error("--scale is at most 1")
    names = set(options.names) or set(SCENARIOS) - {SETTINGS.scenario}
    cases = [case for case in CASES.values() if names & {case.name, case.scenario}]
    databases, contenders = options.database or list(PEERS), options.contender or list(LABELS)
    entries = list(runner.plan(cases, databases, contenders, options.rounds))
    if not entries:
        parser.error("those scenarios have no case for that contender and database")

    setup = machine.describe() | {"fsync_ms": machine.fsync_ms()}
    paths = {
        entry.key: far_path(options.results) if CASES[entry.case].round_trip_ms else options.results
        for entry in entries
    }
    files = {
        path: Results.load(path) if options.scale == 1 else Results({}, {})
        for path in paths.values()
    }
    for stored in files.values():
        stored.adopt(setup)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped.
    fresh = {}
    for key, record in runner.run(entries, scale=options.scale, timeout=options.timeout):
        fresh[key] = files[paths[key]].records[key] = record
        if options.scale == 1 and not options.no_save:
            files[paths[key]].save(paths[key])
    results = Results(setup, {k: v for stored in files.values() for k, v in stored.records.items()})
    print(f"\n{tables.targets(results, only=fresh)}")
    failed = [key for key, record in fresh.items() if any("error" in run for run in record["runs"])]
    return f"Failed: {', '.join(failed)}" if failed else 0


def main():
    parser = build_parser()
    options = parser.parse_intermixed_args()
    if options.names == ["report"]:
        results = Results.load(options.results)
        if not results.records:
            parser.error(f"{options.results} has no figures: run the benchmarks first")
        page.write(results, Results.load(far_path(options.results)), options.page)
        return 0
    if not environment.is_active():
        environment.build(options.python)
        environment.enter(sys.argv[1:])
    return measure(parser, options)


if __name__ == "__main__":
    sys.exit(main())
