"""One case for one contender on a fresh database. This process enqueues and observes."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks import contenders, databases, relay
from benchmarks.catalog import CASES
from benchmarks.tally import tally
from benchmarks.worker import Worker, on_its_loop


class Trial:
    """What a scenario is given."""

    def __init__(self, spec, contender, database):
        self.spec = spec
        self.contender = contender
        self.database = database

    def scaled(self, count):
        return max(1, round(count * self.spec["scale"]))

    def observer(self):
        """One more connection to the database."""
        return databases.observe(self.spec["direct_url"], self.spec["server"])

    @asynccontextmanager
    async def workers(self, count=1, *, errors_allowed=False, **gauges):
        """Worker processes that are connected and wait for `start`."""
        workers = [await Worker.spawn(self.spec | gauges) for _ in range(count)]
        try:
            for worker in workers:
                await worker.reply()
            yield workers
            for worker in workers:
                if (error := (await worker.readings())["first_error"]) and not errors_allowed:
                    raise RuntimeError(f"a worker logged an error: {error}")
        finally:
            await asyncio.gather(*(worker.stop() for worker in workers))

    async def preload(self, numbers):
        for start in range(0, len(numbers), 10_000):
            await self.contender.enqueue_many(numbers[start : start + 10_000])
        await self.database.rest(analyze=self.contender.settings.get("analyze", True))

    async def drain_rate(self, numbers):
        """Jobs a second, from the first handler's start until every success is stored.

        Jobs with lower numbers must have completed already.
        """
        await tally.wait(numbers)
        while True:
            asked_at = time.monotonic()  # The answer describes the database as it is now.
            if await self.contender.completed(self.database, numbers.stop) >= numbers.stop:
                return len(numbers) / (asked_at - tally.first_start(numbers))
            await asyncio.sleep(0.003)


async def run(spec):
    """The observer is always on loopback. In a far case, the contender is not."""
    case, spec = CASES[spec["case"]], spec | {"direct_url": spec["url"]}
    if not case.round_trip_ms:
        return await measure(case, spec)
    with relay.far_away(spec["url"], case.round_trip_ms) as url:
        round_trip_ms = await relay.round_trip_ms(url)
        figures = await measure(case, spec | {"url": url})
    rates = {name: figures[name] for name in ("rate", "lone") if name in figures}
    per_trip = {f"{name}_per_trip": rate * round_trip_ms / 1000 for name, rate in rates.items()}
    return figures | per_trip | {"round_trip_ms": round_trip_ms}


async def measure(case, spec):
    tally.attach(spec["tally"])
    contender = contenders.load(spec["contender"], spec["database"])(spec["url"], spec["settings"])
    async with contender.connected():
        await contender.install()
        async with databases.observe(spec["direct_url"], spec["server"]) as database:
            return await case.measure(Trial(spec, contender, database))


if __name__ == "__main__":
    spec = json.loads(sys.argv[1])
    Path(spec["output"]).write_text(json.dumps(on_its_loop(run, spec)))
