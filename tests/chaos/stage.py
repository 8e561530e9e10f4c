"""The processes of a fault run, each with its own link to the database."""

import asyncio
import time

from queue_runtime import Call, Runtime
from tests.chaos.ledger import last_health
from tests.support.waiting import eventually

WORKER_OPTIONS = {"poll_interval": 0.25, "repair": False}
"""The repair sweep would hide a dropped wake."""
WORKERS = 3
PRODUCERS = 2


class Stage:
    """The first worker is never killed, so it has to recover from everything else.

    With a `release`, its workers run first, and are stopped before this code starts and migrates.
    Its producer stays to the end.
    """

    def __init__(self, site, fleet, lease, worker_module, release=None):
        self.lease = lease
        self.site = site
        self.fleet = fleet
        self.workers = []
        self.producers = []
        self.released_pids = set()
        self._worker_module = worker_module
        self._release = release

    async def start(self, seed, jobs, seconds, mix):
        self.workers = [await self.site.member() for _ in range(WORKERS)]
        self.producers = [await self.site.member() for _ in range(PRODUCERS)]
        load = {"quota": jobs / PRODUCERS, "rate": jobs / PRODUCERS / seconds}

        async def produce(member):
            seeded = f"{seed}.{self.producers.index(member)}"
            settings = {**load, "seed": seeded, "mix": None if member.release else mix}
            await self._start(member, "tests.chaos.producer", **settings)

        if self._release:
            for member in (*self.workers[1:], self.producers[0]):
                member.release = self._release
            await asyncio.gather(*map(self.replace, self.workers[1:]), produce(self.producers[0]))
            await self._stop_released_workers()
        await asyncio.gather(*(self.replace(w) for w in self.workers if not w.process))
        await asyncio.gather(*(produce(p) for p in self.producers if not p.process))

    async def replace(self, worker):
        options = {"lease": self.lease, **WORKER_OPTIONS}
        await self._start(worker, self._worker_module, worker=options)

    async def _stop_released_workers(self):
        sql = "SELECT 1 FROM queue_runtime_jobs WHERE state = 'completed' LIMIT 1 OFFSET 10"
        await eventually(lambda: self.site.sql(sql))
        old = [worker for worker in self.workers if worker.release]
        assert not await self.fleet.stop([worker.process for worker in old])
        for worker in old:
            worker.release = worker.process = None

    async def _start(self, member, module, **settings):
        member.process = process = await self.fleet.start(
            module, member.url, host=member.host, release=member.release, **settings
        )
        if member.release:
            self.released_pids.add(process.pid)
        ledger = self.fleet.folder / f"{process.pid}.ledger"
        deadline = time.monotonic() + 300  # faults go on meanwhile, and each can foil a start
        while not (ledger.exists() and ledger.stat().st_size):
            if process.returncode is not None or time.monotonic() > deadline:
                raise RuntimeError(f"a process did not start: {self.log_of(process)}")
            await asyncio.sleep(0.05)

    def log_of(self, process):
        return (self.fleet.folder / f"{process.pid}.log").read_text()[-2000:]

    def complaints(self, phrases):
        logs = [path.read_text() for path in self.fleet.folder.glob("*.log")]
        return sum(log.count(phrase) for log in logs for phrase in phrases)

    async def drain(self, patience):
        """Until every job is final, or none has become so for `patience` seconds."""
        sql = (
            "SELECT count(*) FROM queue_runtime_jobs"
            " WHERE finalized_at IS NULL AND kind NOT IN ('tick', 'endless')"
        )
        fewest, progressed_at = None, time.monotonic()
        while time.monotonic() < progressed_at + patience:
            asked_at = time.monotonic()
            ((left,),) = await asyncio.to_thread(self.site.sql, sql)
            if not left:
                return
            if fewest is None or left < fewest:
                fewest, progressed_at = left, time.monotonic()
            # Counting a million rows would otherwise take the CPU from the workers.
            await asyncio.sleep(min(0.2 + 10 * (time.monotonic() - asked_at), patience / 4))

    async def unrecovered(self, patience):
        """Each worker must run a job that only it can take, and call itself healthy."""
        pids = [worker.process.pid for worker in self.workers]
        async with Runtime(self.site.url) as runtime:
            calls = [Call("work", {"name": f"probe-{pid}"}, queue=f"probe-{pid}") for pid in pids]
            probes = await runtime.enqueue_many(calls)
            deadline = time.monotonic() + patience
            while True:
                health = {pid: last_health(self.fleet.folder, pid) for pid in pids}
                states = [(await probe.job()).state for probe in probes]
                problems = [
                    f"recovery: worker {pid} has its probe {state}, and reports {health[pid]}"
                    for pid, state in zip(pids, states, strict=True)
                    if state != "completed" or health[pid]
                ]
                if not problems or time.monotonic() > deadline:
                    return problems
                await asyncio.sleep(0.2)
