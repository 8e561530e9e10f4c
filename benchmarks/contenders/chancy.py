"""Chancy with its asyncio executor."""

import logging
from contextlib import asynccontextmanager

from chancy import Chancy, Queue, Worker, job

from benchmarks.contenders import CONCURRENCY, Contender
from benchmarks.tally import tally


@job(queue="default")
async def noop(*, number: int):
    tally.mark(number)


class Entry(Contender):
    drain_jobs = 5_000
    # Without eager polling it fetches one batch every five seconds, so all of these have it on.
    candidates = (
        {"default_plugins": False, "send_outgoing_interval": 0.02, "analyze": False},
        {"default_plugins": False, "send_outgoing_interval": 0.02, "analyze": True},
        {"default_plugins": False, "send_outgoing_interval": 0.2, "analyze": False},
        {"default_plugins": False, "send_outgoing_interval": 1, "analyze": False},
        {"default_plugins": True, "send_outgoing_interval": 1, "analyze": False},
    )
    count_waiting = "SELECT count(*) FROM chancy_jobs WHERE state = 'pending'"
    count_completed = "SELECT count(*) FROM chancy_jobs WHERE state = 'succeeded'"

    @asynccontextmanager
    async def connected(self):
        async with Chancy(
            self.url,
            min_connection_pool_size=2,
            no_default_plugins=not self.settings["default_plugins"],
            log=logging.getLogger("chancy"),
        ) as self.app:
            yield

    async def install(self):
        await self.app.migrate()
        await self.app.declare(
            Queue(
                "default",
                concurrency=CONCURRENCY,
                executor=Chancy.Executor.Async,
                eager_polling=True,
            ),
            upsert=True,
        )

    async def enqueue(self, number):
        await self.app.push(noop.job.with_kwargs(number=number))

    async def enqueue_many(self, numbers):
        jobs = [noop.job.with_kwargs(number=number) for number in numbers]
        async for _ in self.app.push_many(jobs, batch_size=len(jobs)):
            pass

    def working(self):
        worker = Worker(self.app, register_signal_handlers=False)
        worker.send_outgoing_interval = self.settings["send_outgoing_interval"]
        return worker
