"""Every case that can be run. The part of a name before the colon is its scenario."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from benchmarks.contenders import CEILING, OURS, PEERS
from benchmarks.scenarios import (
    chords,
    costs,
    crowding,
    draining,
    enqueueing,
    fleets,
    flows,
    graphs,
    moving,
    named_flows,
    sagas,
    streams,
    trees,
    waiting,
)

ALL_PEERS = (*PEERS["postgres"], *PEERS["sqlite"])
MILLION = 1_000_000


@dataclass(frozen=True)
class Case:
    name: str
    measure: Callable
    settings: dict = field(default_factory=dict)
    contenders: tuple[str, ...] = (OURS,)
    databases: tuple[str, ...] = ("postgres", "sqlite")
    rounds: int = 1
    round_trip_ms: float = 0
    """How far away the contender's Postgres is."""

    @property
    def scenario(self):
        return self.name.partition(":")[0]


def far():
    def case(name, measure, settings=None, peers=(), rounds=3):
        contenders = (OURS, *peers)
        return Case(f"far:{name}", measure, settings or {}, contenders, ("postgres",), rounds, 2)

    def drain(name, jobs, measure=draining.drain, **settings):
        return case(name, partial(measure, jobs=jobs), settings)

    enqueue = partial(enqueueing.enqueue, seconds=0.5)
    yield case("drain", draining.drain, peers=("pgqueuer", "gylo", "pgtask"), rounds=2)
    yield case("enqueue", enqueue, peers=("pgqueuer",), rounds=2)
    yield case("latency", partial(waiting.latency, jobs=50), peers=("pgqueuer",), rounds=1)
    yield case("steps", partial(flows.steps, jobs=2_000), {"workload": "steps"}, ("dbos",), 1)
    yield case("wait", flows.step_wait_step, {"workload": "step_wait_step"}, ("dbos",), 1)
    yield case("enqueue-unique", enqueue, {"workload": "unique"})
    yield case("result", partial(waiting.results, jobs=100))
    yield drain("groups-10", 2_000, draining.groups, workload="groups", count=10)
    yield drain("limits", 5_000, workload="loose_limits", tenants=100)
    yield drain("keep-0", 10_000, workload="unkept", end_state="deleted")
    yield case(
        "one-at-a-time", partial(draining.drain, jobs=150), {"workload": "one_at_a_time"}, rounds=1
    )
    yield case(
        "rate",
        partial(draining.paced, jobs=300),
        {"workload": "steady_rate", "rate": 100},
        rounds=1,
    )


def flat_costs():
    for runs in (1_000, 10_000):
        measure = partial(costs.one_of_many_runs, runs=runs)
        yield Case(f"costs:runs-{runs}", measure, {"workload": "many_runs"})
    for unserved in (3_000, 30_000):
        measure = partial(costs.beside_unserved, unserved=unserved)
        yield Case(f"costs:unserved-{unserved}", measure, {"workload": "fair", "tenants": 1})
    for jobs in (10, 100):
        settings = {"workload": "heavy", "runtime": {"max_payload": 2**24}}
        yield Case(f"costs:heavy-{jobs}", partial(costs.heavy_arguments, jobs=jobs), settings)
    for jobs in (1_000, 10_000):
        measure = partial(crowding.old_transaction, jobs=jobs)
        for name, settings in (
            ("groups", {"workload": "groups", "count": 10}),
            ("limits", {"workload": "loose_limits", "tenants": 100}),
        ):
            yield Case(f"costs:snapshot-{name}-{jobs}", measure, settings, databases=("postgres",))


def head_to_head():
    rivals = (OURS, *ALL_PEERS)
    yield Case("drain", draining.drain, contenders=(*rivals, CEILING), rounds=5)
    yield Case("uvloop", draining.drain, {"uvloop": True}, (OURS, "pgqueuer"), rounds=3)
    uncapped = {"max_concurrent_tasks": None, "batch_size": 100}
    yield Case("uncapped", draining.drain, uncapped, contenders=("pgqueuer",), rounds=3)
    enqueue = partial(enqueueing.enqueue, seconds=0.6)
    yield Case("enqueue", enqueue, contenders=rivals, rounds=5)
    latency = partial(waiting.latency, jobs=100)
    yield Case("latency", latency, contenders=rivals, rounds=3)
    yield Case("latency:fast-poll", latency, {"poll": 0.01}, contenders=("huey",))


def everyday():
    def drain(name, jobs, measure=draining.drain, **settings):
        return Case(f"everyday:{name}", partial(measure, jobs=jobs), settings, rounds=3)

    steps = partial(flows.steps, jobs=4_000)
    yield Case("everyday:steps", steps, {"workload": "steps"}, (OURS, "dbos"), rounds=3)
    yield drain("threads", 10_000, workload="threads")
    yield drain("progress", 10_000, workload="progress")
    yield drain("unique", 10_000, workload="unique")
    yield drain("keep-0", 10_000, workload="unkept", end_state="deleted")
    with_errors = partial(draining.drain, errors_allowed=True)
    yield drain("failing", 5_000, with_errors, workload="failing", end_state="discarded")
    yield drain("slots-10", 5_000, slots=10)
    enqueue = partial(enqueueing.enqueue, seconds=0.6)
    yield Case("everyday:enqueue-unique", enqueue, {"workload": "unique"}, rounds=3)
    from_sync_code = partial(enqueueing.from_sync_code, seconds=1.5)
    yield Case("everyday:enqueue-sync", from_sync_code, contenders=(OURS, "huey"), rounds=3)


def order_and_limits():
    def groups(name, count, size):
        measure = partial(draining.groups, jobs=count * size)
        return Case(name, measure, {"workload": "groups", "count": count}, rounds=3)

    yield groups("groups", 2_000, 10)
    yield groups("long-groups:200", 10, 200)
    yield groups("long-groups:2000", 10, 2_000)
    yield Case("limits", draining.drain, {"workload": "loose_limits", "tenants": 100}, rounds=3)
    for blocked in (1, 100_000):
        measure = partial(crowding.blocked_key, blocked=blocked, jobs=10_000)
        yield Case(
            f"blocked-key:{blocked}", measure, {"workload": "stuck_tenant", "tenants": 1_000}
        )


def large_tables():
    for kind in ("finished", "future", "paused", "foreign"):
        yield Case(f"crowd:{kind}", partial(crowding.crowd, rows=MILLION, of=kind))
    for rows in (100_000, MILLION):
        yield Case(f"backlog:{rows}", partial(crowding.backlog, rows=rows, jobs=50_000))
    yield Case("kinds", draining.drain, {"workload": "kinds", "count": 100})
    yield Case("no-analyze", partial(crowding.no_analyze, jobs=20_000))
    old_transaction = partial(crowding.old_transaction, jobs=100_000)
    yield Case("old-transaction", old_transaction, databases=("postgres",))


def in_service():
    for count in (1, 2, 4, 8):
        # Long enough that most of the time is not the workers' opening their connections.
        measure = partial(draining.processes, jobs=100_000, count=count)
        yield Case(f"processes:{count}", measure, rounds=3)
    yield Case("idle", partial(waiting.idle, seconds=5))
    crowded = {"workload": "registered", "count": 500, "queues": 200}
    yield Case("idle:crowded", partial(waiting.idle, seconds=5), crowded)
    for count in (50, 500):
        settings = {"workload": "registered", "count": count}
        yield Case(f"registered:{count}", partial(waiting.latency, jobs=100), settings)
    yield Case("loop-lag", partial(draining.loop_lag, jobs=20_000))
    yield Case("mix", partial(draining.mix, jobs=10_000), {"workload": "mix", "fail_every": 20})
    yield Case("batches", draining.drain, {"workload": "batches", "size": 100})
    for children in (10_000, 100_000):
        yield Case(f"tree:{children}", partial(trees.tree, children=children), {"workload": "tree"})
    for name, shape in (("dependencies", graphs.fan_in), ("dependants", graphs.fan_out)):
        for edges in (10_000, 100_000):
            yield Case(f"{name}:{edges}", partial(graphs.graph, shape=shape, edges=edges))


def workflows():
    settings = {"workload": "step_wait_step"}
    yield Case("flows:wait", flows.step_wait_step, settings, (OURS, "dbos"), rounds=3)
    latency = partial(flows.signal_latency, jobs=100)
    yield Case("flows:signal", latency, {"workload": "signalled"}, rounds=3)
    sleepers = partial(flows.sleepers, rows=MILLION)
    yield Case("flows:sleepers", sleepers, {"workload": "beside_sleepers"})
    yield Case("named:generations", partial(named_flows.generations, count=10_000))
    yield Case("named:signal", partial(named_flows.signal_by_key, rows=MILLION, signals=500))
    yield Case("sagas:undo", partial(sagas.undoable_steps, jobs=1_000))
    yield Case("sagas:check", partial(sagas.check_replay, flows=10_000))
    for count in (30, 300):
        yield Case(f"rounds:{count}", partial(flows.rounds, count=count), {"workload": "rounds"})


def streaming():
    settings = {"workload": "emitting"}
    yield Case("streams:latency", partial(streams.latency, items=100), settings, rounds=3)
    readers = partial(streams.many_readers, jobs=500, seconds=10)
    yield Case("streams:readers", readers, settings | {"slots": 500})
    yield Case("streams:storing", partial(streams.storing, items=10_000), settings, (OURS, "dbos"))
    yield Case("streams:conversation", partial(streams.conversation, turns=300))


def isolation():
    no_op, settings = partial(draining.drain, jobs=5_000), {"workload": "in_child"}
    yield Case("child:no-op", no_op, settings, (OURS, "celery"), rounds=3)
    for count in (1, 2):
        busy = settings | {"busy": True, "children": count}
        yield Case(f"child:cpu-{count}", partial(draining.loop_lag, jobs=60 * count), busy)
    yield Case("fair:1000", draining.drain, {"workload": "fair", "tenants": 1_000}, rounds=3)
    crowded = partial(crowding.backlog, rows=MILLION, jobs=50_000, tenants=100_000)
    yield Case("fair:100000", crowded, {"workload": "fair", "tenants": 100_000})


def on_celery():
    no_op, settings = partial(draining.drain, jobs=5_000), {"workload": "celery"}
    yield Case("celery:no-op", no_op, settings, (OURS, "celery"), rounds=3)
    for parts in (1_000, 10_000):
        yield Case(f"celery:chord-{parts}", partial(chords.wide_chord, parts=parts), settings)


def operating():
    on_postgres = partial(Case, databases=("postgres",))
    yield Case("search", partial(crowding.search, rows=MILLION))
    yield Case("migration", partial(moving.migration, rows=MILLION, held=30))
    for target in ("postgres", "sqlite"):
        yield on_postgres(f"copy:{target}", partial(moving.copy, rows=MILLION, to=target))
    for count in (1, 10, 40):
        yield on_postgres(f"fleet:{count}", partial(fleets.herd, count=count, jobs=200))
    yield on_postgres("fleet:connections", partial(fleets.connections, count=40, jobs=50_000))
    for count in (1, 100):
        yield on_postgres(f"shards:{count}", partial(fleets.idle_shards, count=count, seconds=30))


SETTINGS = Case("settings", draining.drain, contenders=ALL_PEERS, rounds=3)
"""The drain once for each of a peer's candidate settings. It runs only when it is named."""

CASES = {
    case.name: case
    for case in (
        *far(),
        *head_to_head(),
        *everyday(),
        *order_and_limits(),
        *large_tables(),
        *flat_costs(),
        *in_service(),
        *workflows(),
        *streaming(),
        *isolation(),
        *on_celery(),
        *operating(),
        SETTINGS,
    )
}
SCENARIOS = list(dict.fromkeys(case.scenario for case in CASES.values()))
