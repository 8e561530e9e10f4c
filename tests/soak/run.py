"""One database's soak."""

import asyncio
import tempfile
import time
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path

from queue_runtime import Runtime
from tests.chaos.fleet import Fleet
from tests.chaos.sites import SITES
from tests.soak import gauges
from tests.support.waiting import eventually

SAMPLES = 120


@dataclass
class Soak:
    version: str
    jobs: int = 0
    cores: float = 0
    samples: list = field(default_factory=list)
    problems: list = field(default_factory=list)


async def soak(database, seconds, rate):
    """Two workers with the default settings, and a producer. Finished jobs are kept briefly."""
    keep = seconds / 20
    with tempfile.TemporaryDirectory(prefix="queue-runtime-soak-") as folder:
        async with (
            SITES[database](Path(folder)) as site,
            aclosing(Fleet(Path(folder), keep=keep, worker={})) as fleet,
        ):
            async with Runtime(site.url) as runtime:
                await runtime.queues.update("default", retention=keep)
            for _ in range(2):
                await fleet.start("tests.chaos.worker", site.url)
            await fleet.start("tests.chaos.producer", site.url, seed=0, rate=rate)
            result = Soak(site.version)
            await eventually(lambda: fleet.acknowledged, patience=300)
            await _watch(site, fleet, seconds, result)
            ((unfinished,),) = site.sql(
                "SELECT count(*) FROM queue_runtime_jobs WHERE finalized_at IS NULL"
            )
            result.jobs = fleet.acknowledged
            if result.jobs < 0.9 * rate * seconds or unfinished > 10 * rate:
                result.problems.append(f"fell behind: {result.jobs} jobs, {unfinished} unfinished")
            for process in await fleet.stop(fleet.started):
                log = Path(folder, f"{process.pid}.log").read_text()
                result.problems.append(f"a process ended with {process.returncode}: {log[-2000:]}")
    return result


async def _watch(site, fleet, seconds, result):
    of_database = getattr(gauges, f"of_{site.name}")
    pids = [process.pid for process in fleet.started]
    started = time.monotonic()
    for number in range(1, SAMPLES + 1):
        await asyncio.sleep(started + seconds * number / SAMPLES - time.monotonic())
        if any(process.returncode is not None for process in fleet.started):
            result.samples.clear()
            return
        sample = gauges.of_processes(pids) | await asyncio.to_thread(of_database, site, pids)
        result.samples.append(sample)
    result.cores = gauges.cpu_seconds(pids) / seconds
    unseen = [name for name, value in result.samples[-1].items() if value <= 0]
    result.problems += [f"{name} could not be measured" for name in unseen]
    growing = [gauge.name for gauge in gauges.GAUGES if not gauge.levels_off(result.samples)]
    result.problems += [f"{name} kept growing" for name in growing]
