"""queue-runtime at its defaults. The setting `workload` picks the tasks that it registers."""

from benchmarks.contenders import CONCURRENCY, Contender, workloads
from queue_runtime import Call, Runtime


class Entry(Contender):
    count_waiting = "SELECT count(*) FROM queue_runtime_jobs WHERE state = 'available'"

    def __init__(self, url, settings):
        super().__init__(url, settings)
        self.runtime = Runtime(url)
        options = dict(settings)
        register = getattr(workloads, options.pop("workload", "plain"))
        self.task, self.call = register(self.runtime, **options)
        self.measured_after = 0  # Rows up to this id are only there to be in the way.

    def connected(self):
        return self.runtime

    async def enqueue(self, number):
        return await self.runtime.enqueue(self.call(number))

    async def enqueue_many(self, numbers):
        return await self.runtime.enqueue_many([self.call(number) for number in numbers])

    async def enqueue_foreign(self, number):
        await self.runtime.enqueue(Call("known_to_no_worker", {"number": number}))

    def working(self):
        return self.runtime.worker(concurrency=CONCURRENCY)

    async def completed(self, database, enqueued):
        return await database.value(
            "SELECT count(CASE WHEN state = 'completed' THEN 1 END) FROM queue_runtime_jobs"
            f" WHERE id > {self.measured_after}"
        )
