"""The rows of the table: each measure, what it is compared with, and its target."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.contenders import CEILING, LABELS, OURS, PEERS

DATABASES = {"postgres": "Postgres", "sqlite": "SQLite"}
TESTS = {
    "at least": operator.ge,
    "above": operator.gt,
    "at most": operator.le,
    "under": operator.lt,
}


@dataclass(frozen=True)
class Reference:
    """The best median of some cases for some contenders. An empty label names the winner."""

    cases: tuple[str, ...]
    field: str
    contenders: tuple[str, ...] = (OURS,)
    label: str = ""
    best: Callable = max


@dataclass(frozen=True)
class Measure:
    """With a reference, the target is a ratio to it. Without one it is in the measure's unit."""

    title: str
    case: str
    field: str = "rate"
    unit: str = "jobs/s"
    reference: Reference | None = None
    target: tuple[str, float] | None = None


PLAIN = Reference(("drain",), "rate", label="plain drain")


def far():
    def beside(title, case, peer, field="rate", unit="jobs/s", best=max):
        reference = Reference((f"far:{case}",), field, (peer,), best=best)
        return Measure(title, f"far:{case}", field, unit, reference)

    yield beside("Drain", "drain", "pgqueuer")
    yield beside("Drain, beside gylo", "drain", "gylo")
    yield beside("Drain, beside pgtask", "drain", "pgtask")
    yield beside("Single enqueues, one caller", "enqueue", "pgqueuer", "lone")
    yield beside("Single enqueues, 100 callers", "enqueue", "pgqueuer", "concurrent")
    yield beside("Bulk enqueue", "enqueue", "pgqueuer", "bulk")
    yield beside("Enqueue to start, median", "latency", "pgqueuer", "median_ms", "ms", min)
    yield beside("Steps, in flows of five", "steps", "dbos", unit="steps/s")
    yield beside("Flows of step, wait, step", "wait", "dbos", unit="flows/s")
    yield Measure("Unique enqueues, one caller", "far:enqueue-unique", "lone")
    yield Measure("Enqueue and await the result, one caller", "far:result")
    yield Measure("10 groups", "far:groups-10")
    yield Measure("Limits that are never reached", "far:limits")
    yield Measure("Jobs with `keep=0`", "far:keep-0")
    yield Measure("`ConcurrencyLimit(1)`", "far:one-at-a-time")
    yield Measure("`RateLimit(100, burst=1)`", "far:rate", target=("at least", 90))


def for_each_round_trip():
    """The far rates, times the round trip that was measured. These are only printed."""
    for case, field, least in (
        ("drain", "rate", 30),
        ("groups-10", "rate", 3.5),
        ("limits", "rate", 12),
        ("keep-0", "rate", 22),
        ("steps", "rate", 25),
        ("result", "rate", 0.2),
        ("enqueue-unique", "lone", 0.55),
    ):
        name = f"far:{case}"
        yield Measure(name, name, f"{field}_per_trip", "a round trip", target=("at least", least))


def flat_costs():
    def flat(title, case, sizes, field, unit, most=1.5):
        small, large = sizes
        reference = Reference((f"costs:{case}-{small}",), field, label=f"{small:,}")
        title, name = title.format(f"{large:,}"), f"costs:{case}-{large}"
        return Measure(title, name, field, unit, reference, ("at most", most))

    usual = 1_000, 10_000
    yield flat("One child of {} `ctx.run` calls ends, CPU", "runs", usual, "cpu_seconds", "s", 12)
    title = "Start of a fair job beside {} that no worker has"
    yield flat(title, "unserved", (3_000, 30_000), "median_ms", "ms")
    yield flat("Worker memory, {} jobs of 15 MiB", "heavy", (10, 100), "peak_mb", "MB")
    for case, jobs in (("groups", "grouped"), ("limits", "limited")):
        title = f"Server CPU per job, {{}} {jobs} jobs under an old transaction"
        yield flat(title, f"snapshot-{case}", usual, "server_cpu_us", "µs")


def against_peers(database):
    peers, on_postgres = PEERS[database], database == "postgres"

    def fastest(case, field, best=max):
        return Reference((case,), field, peers, best=best)

    def rate(title, case, field, reference, target=None):
        return Measure(title, case, field, "jobs/s", reference, target)

    def delay(title, field, reference, target=None):
        return Measure(f"Enqueue to start, {title}", "latency", field, "ms", reference, target)

    drain = fastest("drain", "rate")
    yield rate("Drain", "drain", "rate", drain, ("at least", 4 if on_postgres else 8))
    yield rate("Drain, beside the ceiling", "drain", "rate", replace(drain, contenders=(CEILING,)))
    on_uvloop = Reference(("uvloop",), "rate", ("pgqueuer",)) if on_postgres else PLAIN
    yield rate("Drain on uvloop", "uvloop", "rate", on_uvloop)
    if on_postgres:
        uncapped = Reference(("uncapped",), "rate", ("pgqueuer",), "PgQueuer")
        yield rate("Drain, beside a peer with no concurrency cap", "drain", "rate", uncapped)
        yield rate(
            "Drain with 2,000 groups, beside peers with none", "groups", "rate", drain, ("above", 1)
        )
        cheapest = fastest("drain", "server_cpu_us", min)
        yield Measure("Server CPU per job drained", "drain", "server_cpu_us", "µs", cheapest)

    target = "at least", 2 if on_postgres else 20
    yield rate("Bulk enqueue", "enqueue", "bulk", fastest("enqueue", "bulk"), target)
    target = "at least", 1
    yield rate("Single enqueues, one caller", "enqueue", "lone", fastest("enqueue", "lone"), target)
    lone = Reference(("enqueue",), "lone", label="one caller")
    yield rate("Single enqueues, 100 callers", "enqueue", "concurrent", lone, ("at least", 8))

    target = ("under", 1) if on_postgres else ("at most", 0.1)
    yield delay("median", "median_ms", fastest("latency", "median_ms", min), target)
    yield delay("p99", "p99_ms", fastest("latency", "p99_ms", min))
    if not on_postgres:
        case, target = "everyday:enqueue-sync", ("at least", 0.6)
        yield rate("`enqueue_sync`, beside Huey", case, "lone", fastest(case, "lone"), target)
        eager = fastest("latency:fast-poll", "median_ms", min)
        yield delay("median, beside a peer that polls every 10 ms", "median_ms", eager)


def share(title, case, least, reference=PLAIN):
    return Measure(title, case, reference=reference, target=("at least", least))


def everyday():
    yield replace(share("Steps, in flows of five", "everyday:steps", 0.8), unit="steps/s")
    yield share("Plain `def` handlers", "everyday:threads", 0.5)
    yield share("Jobs that await their progress", "everyday:progress", 0.4)
    yield share("Unique jobs", "everyday:unique", 0.7)
    yield share("Jobs with `keep=0`", "everyday:keep-0", 0.9)
    yield share("Jobs that fail", "everyday:failing", 0.25)
    yield share("Ten slots", "everyday:slots-10", 0.4)
    for title, case, field, least, label in (
        ("Unique enqueues, 100 callers", "enqueue-unique", "concurrent", 0.6, "not unique"),
        ("`enqueue_sync`, one caller", "enqueue-sync", "lone", 0.9, "`enqueue`"),
    ):
        plain = Reference(("enqueue",), field, label=label)
        yield replace(share(title, f"everyday:{case}", least, plain), field=field)


def under_load(database):
    for kind in ("finished", "future", "paused", "foreign"):
        yield share(f"Drain beside 1,000,000 {kind} jobs", f"crowd:{kind}", 0.8)
    yield share("Drain of a 1,000,000-job backlog", "backlog:1000000", 0.8)
    yield share("Drain of 100 kinds", "kinds", 0.5)
    yield share("Drain after empty to full, no ANALYZE", "no-analyze", 0.7)
    if database == "postgres":
        yield share("Drain of 100,000 under an old transaction", "old-transaction", 0.5)
    counts = tuple(f"processes:{count}" for count in (1, 2, 4, 8))
    best = Reference(counts, "rate", label="best of 1, 2, 4 and 8")
    yield share("Eight worker processes", "processes:8", 0.8, best)
    yield Measure(
        "Eight worker processes, errors", "processes:8", "errors", "errors", target=("at most", 0)
    )
    yield Measure("Realistic mix", "mix", reference=PLAIN)
    yield Measure("Batch handler, 100 jobs a call", "batches", reference=PLAIN)


def order_and_limits():
    yield share("2,000 groups of 10", "groups", 0.3)
    yield share("Limits that are never reached", "limits", 0.5)
    yield share("10 groups of 200", "long-groups:200", 0.25)
    short = Reference(("long-groups:200",), "rate", label="10 groups of 200")
    yield share("10 groups of 2,000", "long-groups:2000", 0.8, short)
    title, case = "Other keys beside 100,000 blocked jobs", "blocked-key:100000"
    yield share(title, case, 0.7, Reference(("blocked-key:1",), "rate", label="none blocked"))
    yield Measure(
        f"{title}, slowest start", case, "slowest_start_ms", "ms", target=("at most", 100)
    )
    for case, job, others in (
        ("tree", "Parent of", "children"),
        ("dependencies", "Job with", "dependencies"),
        ("dependants", "Job with", "dependants"),
    ):
        for cost, field, unit in (("time", "seconds", "s"), ("memory", "growth_mb", "MB")):
            small = Reference((f"{case}:10000",), field, label=f"10,000 {others}")
            title = f"{job} 100,000 {others}, {cost}"
            yield Measure(title, f"{case}:100000", field, unit, small, ("at most", 12))


def footprint():
    yield Measure("Idle worker, CPU", "idle", "cpu_percent", "% of a core", target=("at most", 1))
    yield Measure("Idle worker, statements", "idle", "queries", "a second", target=("at most", 10))
    title = "Idle worker with 200 queues and 500 tasks, CPU"
    yield Measure(title, "idle:crowded", "cpu_percent", "% of a core", target=("under", 5))
    fewer = Reference(("registered:50",), "median_ms", label="50 tasks")
    yield Measure("Enqueue to start with 500 tasks", "registered:500", "median_ms", "ms", fewer)
    memory = Measure("Worker memory, 1,000,000 queued", "backlog:1000000", "peak_mb", "MB")
    yield replace(memory, target=("under", 60))
    smaller = Reference(("backlog:100000",), "peak_mb", label="100,000 queued")
    yield replace(memory, title="Worker memory, growth", reference=smaller, target=("at most", 1.1))
    yield Measure(
        "Event loop lag in a drain, p99", "loop-lag", "p99_ms", "ms", target=("under", 20)
    )


def workflows():
    for title, case, unit, least in (
        ("Steps, beside DBOS", "everyday:steps", "steps/s", 40),
        ("Flows of step, wait, step", "flows:wait", "flows/s", 10),
    ):
        yield replace(share(title, case, least, Reference((case,), "rate", ("dbos",))), unit=unit)
    start = Reference(("latency",), "median_ms", label="enqueue to start")
    title = "Signal to resumed handler, median"
    yield Measure(title, "flows:signal", "median_ms", "ms", start, ("at most", 2))
    title, case = "beside 1,000,000 waiting flows", "flows:sleepers"
    yield share(f"Drain {title}", case, 0.8)
    yield Measure(f"Worker memory {title}", case, "peak_mb", "MB", target=("under", 60))
    for when, figure in (("just", "cpu_percent"), ("45 s", "settled_cpu_percent")):
        idle = f"Idle CPU {title}, {when} after a deploy"
        yield Measure(idle, case, figure, "% of a core", target=("at most", 1))
    for what in ("time", "rows"):
        title = f"Generation 10,000 of a flow, in {what}"
        yield Measure(
            title,
            "named:generations",
            f"{what}_ratio",
            "times generation 10",
            None,
            ("at most", 1.2),
        )
    title = "A signal by key among 1,000,000 flows"
    yield Measure(title, "named:signal", "time_ratio", "times one by id", None, ("at most", 1.5))
    title = "Steps that have an undo"
    yield Measure(title, "sagas:undo", "rate_ratio", "of the plain rate", None, ("at least", 0.8))
    title = "The check before a deploy, on 10,000 waiting flows"
    yield Measure(title, "sagas:check", "seconds", "s", None, ("at most", 60))
    fewer = Reference(("rounds:30",), "round_ms", label="30 rounds")
    title = "A round of `gather`, in 300 rounds"
    yield Measure(title, "rounds:300", "round_ms", "ms", fewer, ("at most", 1.5))


def streaming():
    title = "From `emit` to a reader in another process, median"
    yield Measure(title, "streams:latency", "median_ms", "ms", target=("under", 25))
    title, case = "500 jobs that emit 50 items a second, each with a reader", "streams:readers"
    yield Measure(title, case, "rate", "items/s")
    yield Measure(f"{title}: delay after 10 s", case, "last_ms", "ms", target=("under", 1000))
    yield Measure(f"{title}: readers' queries", case, "queries", "a second")
    dbos = Reference(("streams:storing",), "rate", ("dbos",))
    yield replace(share("Items stored", "streams:storing", 5, dbos), unit="items/s")
    title, case = "Turn 300 of a conversation, CPU", "streams:conversation"
    yield Measure(title, case, "cpu_ratio", "times turn 10", target=("at most", 1.5))


def isolation():
    celery = Reference(("child:no-op",), "rate", ("celery",))
    yield share("No-op jobs in child processes", "child:no-op", 1, celery)
    one = Reference(("child:cpu-1",), "rate", label="one child")
    yield share("CPU-bound jobs in two children", "child:cpu-2", 1.8, one)
    title = "Event loop lag meanwhile, p99"
    yield Measure(title, "child:cpu-2", "p99_ms", "ms", target=("under", 20))
    celery = Reference(("celery:no-op",), "rate", ("celery",))
    yield share("No-op Celery tasks with results", "celery:no-op", 2, celery)
    small = Reference(("celery:chord-1000",), "seconds", label="1,000 parts")
    title = "A Celery chord of 10,000"
    yield Measure(title, "celery:chord-10000", "seconds", "s", small, ("at most", 12))
    yield share("Fair share among 1,000 tenants", "fair:1000", 0.6)
    fewer = Reference(("fair:1000",), "rate", label="1,000 tenants")
    yield share("Fair share among 100,000 tenants, 1,000,000 jobs", "fair:100000", 0.8, fewer)


def operating():
    def most(title, case, field, unit, bound=None):
        return Measure(
            title, case, field, unit, target=None if bound is None else ("at most", bound)
        )

    yield most("Search of 1,000,000 jobs, first page", "search", "first_page_seconds", "s", 2)
    yield most("Search of 1,000,000 jobs, to the end", "search", "seconds", "s")
    title = "Migrating 1,000,000 jobs under load"
    yield most(title, "migration", "seconds", "s")
    yield most(f"{title}, slowest enqueue", "migration", "longest_wait", "s", 1)
    yield most(f"{title}, jobs lost", "migration", "lost", "jobs", 0)
    for case, way in (("copy:postgres", "from"), ("copy:sqlite", "to")):
        yield most(f"Copying 1,000,000 jobs {way} SQLite", case, "seconds", "s", 60)
        yield most(f"Copying 1,000,000 jobs {way} SQLite, memory", case, "peak_mb", "MB", 150)
    for count in (1, 10, 40):
        title = f"Statements for a lone job, {count} worker{'s' * (count > 1)}"
        yield most(title, f"fleet:{count}", "statements", "statements")
    yield most("Connections of 40 workers, draining", "fleet:connections", "peak", "connections")
    yield most("Connections of 40 workers, idle", "fleet:connections", "idle", "connections", 80)
    for cost, field, unit in (
        ("statements", "queries", "a second"),
        ("CPU", "cpu_percent", "% of a core"),
        ("connections", "connections", "connections"),
    ):
        one = Reference(("shards:1",), field, label="one")
        yield Measure(f"100 idle shards, {cost}", "shards:100", field, unit, one)


def sections(database):
    return {
        "Beside other queues": against_peers(database),
        "Everyday work": everyday(),
        "Workflows": workflows(),
        "Streams and agents": streaming(),
        "Child processes and fair share": isolation(),
        "Groups, limits and graphs": order_and_limits(),
        "Large tables and many workers": under_load(database),
        "Ten times the input": flat_costs(),
        "A worker's footprint": footprint(),
        "Searching, upgrading and spreading": operating(),
    }


def measures(database):
    every = (far(), for_each_round_trip(), *sections(database).values())
    return [measure for section in every for measure in section]


def resolve(reference, results, database):
    """The reference's label and median, of those of its cases and contenders that were run."""
    found = [
        (results.figure(case, database, contender, reference.field).median, contender)
        for case in reference.cases
        for contender in reference.contenders
        if f"{case}/{database}/{contender}" in results.records
    ]
    if not found:
        return None
    median, contender = reference.best(found)
    return reference.label or LABELS[contender], median
