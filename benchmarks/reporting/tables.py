"""The figures as Markdown tables."""

from benchmarks.contenders import CEILING, GUESTS, LABELS, OURS, PEERS
from benchmarks.reporting.measures import DATABASES, TESTS, far, measures, resolve, sections
from benchmarks.results import NotMeasured, TrialFailed

SIDE_BY_SIDE = {
    "Drain, jobs/s": ("drain", "rate"),
    "Jobs drained": ("drain", "jobs"),
    "Server CPU, µs/job": ("drain", "server_cpu_us"),
    "Bulk enqueue, jobs/s": ("enqueue", "bulk"),
    "One caller, jobs/s": ("enqueue", "lone"),
    "100 callers, jobs/s": ("enqueue", "concurrent"),
    "Start, median ms": ("latency", "median_ms"),
    "Start, p99 ms": ("latency", "p99_ms"),
}


_OF_TARGETS = ("met", "**missed**")
_NO_REFERENCE = "nothing to compare with"


def number(value):
    """To three significant digits, which is more than the rounds agree on."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def spread(figure):
    if len(figure.values) == 1:
        return "one run"
    return f"{number(min(figure.values))} to {number(max(figure.values))}"


def markdown(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def judge(measure, results, database):
    """The cells from the figure to the verdict."""
    target = ""
    if measure.target:
        words, bound = measure.target
        target = f"{words} {bound:g}{'x' if measure.reference else ''}"
    try:
        figure = results.figure(measure.case, database, OURS, measure.field)
        reference = measure.reference and resolve(measure.reference, results, database)
    except TrialFailed as error:
        return ["", "", "", target, f"**failed** ({error})"]
    cells = [f"{number(figure.median)} {measure.unit}", spread(figure)]
    if measure.reference and not (reference and reference[1]):
        return [*cells, _NO_REFERENCE, target, ""]

    judged, compared, verdicts = figure.median, "", []
    if reference:
        label, value = reference
        judged /= value
        compared = f"{number(judged)}x {label} ({number(value)})"
    if measure.target:
        verdicts.append("met" if TESTS[words](judged, bound) else "**missed**")
    if reference and set(measure.reference.contenders) <= {*PEERS[database], *GUESTS}:
        winner = measure.reference.best(figure.median, value)
        if winner != figure.median:
            verdicts.append(f"**{label} wins**")
    return [*cells, compared, target, ", ".join(verdicts)]


def summary(measure, results, database):
    figure, _, compared, _, verdict = judge(measure, results, database)
    if compared == _NO_REFERENCE:
        return ""
    notes = [part for part in verdict.split(", ") if part not in _OF_TARGETS]
    return "; ".join(filter(None, [figure, compared, *notes]))


def far_figures(results):
    measured = (m for m in far() if f"{m.case}/postgres/{OURS}" in results.records)
    rows = [[measure.title, summary(measure, results, "postgres")] for measure in measured]
    return markdown(["Measure", "Postgres, 2 ms away"], rows)


def figures(results):
    """By heading, a table for each section, with a column for each database."""
    cells = {}
    for column, database in enumerate(DATABASES):
        for heading, section in sections(database).items():
            for measure in section:
                is_measured = f"{measure.case}/{database}/{OURS}" in results.records
                if is_measured and (text := summary(measure, results, database)):
                    row = cells.setdefault(heading, {}).setdefault(measure.title, ["", ""])
                    row[column] = text
    header = ["Measure", *DATABASES.values()]
    return {
        heading: f"### {heading}\n\n" + markdown(header, [[k, *row] for k, row in rows.items()])
        for heading, rows in cells.items()
    }


def targets(results, only):
    """For the terminal: one row a measure and database, of the records with the keys `only`."""
    rows = [
        [measure.title, label, *judge(measure, results, database)]
        for database, label in DATABASES.items()
        for measure in measures(database)
        if f"{measure.case}/{database}/{OURS}" in only
    ]
    header = ["Measure", "Database", "Median", "Spread", "Compared with", "Target", "Result"]
    return markdown(header, rows) if rows else ""


def cell(results, case, database, contender, field):
    if field == "server_cpu_us" and database != "postgres":
        return ""
    try:
        figure = results.figure(case, database, contender, field)
    except NotMeasured:
        return ""
    except TrialFailed:
        return "failed"
    varies = len(set(figure.values)) > 1
    return number(figure.median) + (f" ({spread(figure)})" if varies else "")


def side_by_side(results):
    rows = []
    for database, label in DATABASES.items():
        for name in (OURS, *PEERS[database], CEILING):
            cells = [
                cell(results, case, database, name, field) for case, field in SIDE_BY_SIDE.values()
            ]
            if any(cells):
                rows.append([LABELS[name], label, *cells])
    return markdown(["Queue", "Database", *SIDE_BY_SIDE], rows)


def peer_settings(results):
    rows = [
        [LABELS[name], ", ".join(f"`{k}={v}`" for k, v in record["settings"].items())]
        for database, peers in PEERS.items()
        for name in peers
        if (record := results.records.get(f"drain/{database}/{name}"))
    ]
    return markdown(["Peer", "Settings"], rows)
