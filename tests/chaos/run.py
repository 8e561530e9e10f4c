"""One database's fault run: load and faults, then calm, then the check."""

import asyncio
import itertools
import random
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass

from tests.chaos import checker, evidence, faults
from tests.chaos.evidence import Fault
from tests.chaos.fleet import Fleet
from tests.chaos.sites import WITH_HOSTS
from tests.chaos.stage import Stage
from tests.support import release
from tests.support.waiting import PATIENCE

SECONDS_PER_FAULT = 1.8
"""About what the faults average. The load is spread over that time."""


@dataclass(frozen=True)
class Plan:
    """The run lasts until it has had `jobs`, `faults`, and each kind of fault.

    `only` names the kinds. The seed fixes the load and the choices, but not the races.
    """

    database: str
    jobs: int
    faults: int
    seed: int
    lease: float = 2.0
    only: tuple = ()
    mix: dict | None = None
    worker_module: str = "tests.chaos.worker"
    patience: float = PATIENCE
    released: bool = False
    """Whether the run begins with an upgrade, from the release to this code."""


@dataclass
class Result:
    version: str
    problems: list
    figures: dict
    injected: Counter


async def run(plan, folder):
    old = release.install() if plan.released else None
    async with (
        WITH_HOSTS[plan.database](
            folder, _megabytes(plan), release.LATEST if old else None
        ) as site,
        aclosing(Fleet(folder, keep=None)) as fleet,
    ):
        stage = Stage(site, fleet, plan.lease, plan.worker_module, old)
        evidence.record_outcomes(site)
        started = time.monotonic()
        await stage.start(plan.seed, plan.jobs, plan.faults * SECONDS_PER_FAULT, plan.mix)
        injector = _Injector(plan, stage)
        await injector.run()
        failed = await fleet.stop([member.process for member in stage.producers])
        await stage.drain(plan.patience)
        problems = await stage.unrecovered(plan.patience)
        failed += await fleet.stop([member.process for member in stage.workers])
        problems += [f"exit: {p.pid} ended with {p.returncode}: {stage.log_of(p)}" for p in failed]
        found = evidence.gather(site, folder, injector.faults, plan.lease)
    if not injector.has_enough:
        problems.append(
            f"time: it ran out, with too few jobs or faults; missing {injector.missing}"
        )
    figures = _figures(found, injector.injected, time.monotonic() - started)
    if old:
        pids = [execution.pid for some in found.executions.values() for execution in some]
        by_release = sum(pid in stage.released_pids for pid in pids)
        figures["Executions by the release"] = f"{by_release:,}"
        if not 0 < by_release < len(pids):
            problems.append(f"deploy: the release ran {by_release} of {len(pids)} executions")
    if not (site.disk or plan.only or site.name == "hosts"):
        figures["Fault: full disk"] = "not run: a tmpfs could not be mounted"
    return Result(site.version, problems + checker.check(found), figures, injector.injected)


def _megabytes(plan):
    if plan.database == "hosts" or (plan.only and faults.full_disk.__name__ not in plan.only):
        return None
    return 300 + plan.jobs // 250


class _Injector:
    def __init__(self, plan, stage):
        self.faults = []
        self.injected = Counter()
        """Only those that took effect."""
        self._plan = plan
        self._stage = stage
        self._tracks = [
            [inject for inject in track if inject.__name__ in plan.only or not plan.only]
            for track in faults.tracks(stage.site)
        ]
        self._deadline = time.monotonic() + 100 + 10 * SECONDS_PER_FAULT * plan.faults

    @property
    def missing(self):
        kinds = [inject.__name__ for track in self._tracks for inject in track]
        return [kind for kind in kinds if not self.injected[kind]]

    @property
    def has_enough(self):
        plan, fleet = self._plan, self._stage.fleet
        enough = self.injected.total() >= plan.faults and fleet.acknowledged >= plan.jobs
        return enough and not self.missing

    async def run(self):
        async with asyncio.TaskGroup() as group:
            for number, track in enumerate(filter(None, self._tracks)):
                group.create_task(self._follow(track, random.Random(f"{self._plan.seed}/{number}")))

    async def _follow(self, track, chance):
        shuffles = (chance.sample(track, len(track)) for _ in itertools.count())
        for inject in itertools.chain.from_iterable(shuffles):
            await asyncio.sleep(chance.uniform(0.1, 0.6))
            if self.has_enough:
                return
            if time.monotonic() > self._deadline:
                return
            fault = Fault(inject.__name__, time.time())
            self.faults.append(fault)
            if await inject(self._stage, fault, random.Random(chance.random())):
                self.injected[fault.kind] += 1
            fault.ended = min(fault.ended, time.time())
            with (self._stage.fleet.folder / "faults").open("a") as diary:
                print(fault, f"after {self._stage.fleet.acknowledged} jobs", file=diary)
            if fault.outage:  # an outage explains much, so most of the run must be without one
                await asyncio.sleep(min(fault.ended - fault.began, 2 * self._plan.lease))


def _figures(found, injected, seconds):
    acknowledged = len({id for _, id in found.acknowledged}) + sum(found.children.values())
    repeats = [cause for *_, cause in checker.repeats(found)]
    counts = {
        "Jobs acknowledged": acknowledged,
        "Calls that failed in a fault": found.refused,
        "Executions": sum(map(len, found.executions.values())),
        "Repeats explained by a fault": len(repeats) - repeats.count(None),
        "Repeats not explained": repeats.count(None),
        "Jobs lost or stuck": len([*checker.lost(found), *checker.stuck(found)]),
        "Effects in transactions": found.effects.total(),
        "Seconds": round(seconds),
        "Faults": injected.total(),
        **{f"Fault: {kind.replace('_', ' ')}": count for kind, count in sorted(injected.items())},
    }
    return {name: f"{count:,}" for name, count in counts.items()}
