"""The processes of a fault run, each with its own link to the database."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

from queue_runtime import Call, Runtime
from tests.chaos.ledger import last_health
from tests.support.proxy import Proxy

WORKER_OPTIONS = {"poll_interval": 0.25, "repair": False}
"""The repair sweep would hide a dropped wake."""
WORKERS = 3
PRODUCERS = 2


@dataclass
class Member:
    url: str
    links: dict
    process: object = None


class Stage:
    """The first worker is never killed, so it has to recover from everything else."""

    def __init__(self, site, fleet, lease, worker_module):
        self.lease = lease
        self.site = site
        self.fleet = fleet
        self.workers = []
        self.producers = []
        self._worker_module = worker_module
        self._links = AsyncExitStack()

    async def start(self, seed, jobs, seconds, mix):
        self.workers = [await self._member() for _ in range(WORKERS)]
        await asyncio.gather(*map(self.replace, self.workers))
        for number in range(PRODUCERS):
            self.producers.append(member := await self._member())
            member.process = await self.fleet.start(
                "tests.chaos.producer",
                member.url,
                seed=f"{seed}.{number}",
                quota=jobs / PRODUCERS,
                rate=jobs / PRODUCERS / seconds,
                mix=mix,
            )
        for member in self.producers:
            await self._started(member)

    async def aclose(self):
        await self._links.aclose()

    async def _member(self):
        if self.site.name == "sqlite":
            return Member(self.site.url, {})
        links = {
            cluster: await self._links.enter_async_context(Proxy(cluster.port))
            for cluster in self.site.clusters
        }
        hosts = ",".join(link.address for link in links.values())
        return Member(f"postgresql://postgres@{hosts}/postgres", links)

    async def replace(self, worker):
        worker.process = await self.fleet.start(
            self._worker_module, worker.url, worker={"lease": self.lease, **WORKER_OPTIONS}
        )
        await self._started(worker)

    async def _started(self, member):
        ledger = self.fleet.folder / f"{member.process.pid}.ledger"
        deadline = time.monotonic() + 300  # faults go on meanwhile, and each can foil a start
        while not (ledger.exists() and ledger.stat().st_size):
            if member.process.returncode is not None or time.monotonic() > deadline:
                raise RuntimeError(f"a process did not start: {self.log_of(member.process)}")
            await asyncio.sleep(0.05)

    def log_of(self, process):
        return (self.fleet.folder / f"{process.pid}.log").read_text()[-2000:]

    def complaints(self, phrases):
        logs = [path.read_text() for path in self.fleet.folder.glob("*.log")]
        return sum(log.count(phrase) for log in logs for phrase in phrases)

    async def drain(self, patience):
        """Until every job is final, or none has become so for `patience` seconds."""
        sql = (
            "SELECT count(*) FROM queue_runtime_jobs WHERE finalized_at IS NULL AND kind <> 'tick'"
        )
        fewest, progressed_at = None, time.monotonic()
        while time.monotonic() < progressed_at + patience:
            ((left,),) = await asyncio.to_thread(self.site.sql, sql)
            if not left:
                return
            if fewest is None or left < fewest:
                fewest, progressed_at = left, time.monotonic()
            await asyncio.sleep(0.2)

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
