"""A producer process. It writes to the ledger only what the queue has acknowledged."""

import asyncio
import contextlib
import itertools
import random
import sqlite3
import time
from functools import partial

from queue_runtime import DatabaseUnavailable, JobNotFound, JobStateError, NotFound, State, Unique
from tests.chaos.application import IS_RELEASE, Application, told_to_stop

MIX = {
    "plain": 1560,
    "slow": 15,
    "failing": 40,
    "snoozing": 20,
    "discarded": 5,
    "delayed": 40,
    "grouped": 80,
    "limited": 50,
    "rated": 30,
    "batched": 60,
    "threaded": 20,
    "effect": 15,
    "unique": 20,
    "tree": 10,
    "cancelled": 5,
    "transactional": 5,
}
if not IS_RELEASE:
    MIX |= {"graph": 15, "expiring": 10, "hopeless": 10, "fair": 60, "apart": 15, "flow": 8}
    MIX |= {"tally": 8, "saga": 8}
    MIX |= {"talk": 6}
ROUND = 0.2
KEYS = 8


class Producer:
    def __init__(self, app):
        self.app = app
        self.random = random.Random(app.settings.seed)
        self.names = (f"{app.settings.seed}-{n}" for n in itertools.count())
        self.acknowledged = 0
        self.readers = set()
        self.outages = (DatabaseUnavailable, sqlite3.OperationalError)
        if not app.settings.url.startswith("sqlite"):
            import psycopg

            self.outages = (DatabaseUnavailable, psycopg.OperationalError)

    async def run(self, stop):
        mix, rate = self.app.settings.mix or MIX, self.app.settings.rate
        started = time.monotonic()
        if not IS_RELEASE:
            self.readers.add(asyncio.create_task(self.follow_for_ever()))
        while not stop.done():
            due = (time.monotonic() - started) * rate
            beyond = max(due - (self.app.settings.quota or due), 0)
            owed = int(due - 0.8 * beyond) - self.acknowledged  # past the quota, it only ticks over
            size = min(owed, int(10 * rate * ROUND) + 1)  # after an outage, catch up gently
            await self.round(self.random.choices(list(mix), list(mix.values()), k=max(size, 0)))
            print(self.acknowledged, flush=True)
            await asyncio.wait([stop], timeout=ROUND)
        for reader in self.readers:
            reader.cancel()

    async def round(self, sorts):
        """A round ends before the next begins, which is what gives a group its order."""
        together, apart = [], []
        for sort in sorts:
            name = next(self.names)
            if action := getattr(self, f"enqueue_{sort}", None):
                apart.append(action(name))
            elif sort == "plain" and self.random.random() < 0.05:
                apart.append(self.enqueue([(name, self.call(sort, name))]))
            else:
                together.append((name, self.call(sort, name)))
        await asyncio.gather(*map(self.bearing_outages, [self.enqueue(together), *apart]))

    async def bearing_outages(self, action):
        try:
            await action
        except self.outages as error:
            self.app.ledger.write("refused", str(error))

    def call(self, sort, name):
        app, chance = self.app, self.random
        key = f"key-{chance.randrange(KEYS)}"
        brief = chance.uniform(0, 0.03)
        # Now and then a job with a slot or a turn outlasts the lease.
        gated = 2.5 if chance.random() < 0.002 else brief
        sometimes_failing = "fail" if chance.random() < 0.1 else ""
        match sort:
            case "plain":
                return app.work.call(name, chance.choice([0, brief]))
            case "slow":
                return app.work.call(name, chance.uniform(0.5, 2.5))
            case "failing":
                return app.work.call(name, brief, "fail")
            case "snoozing":
                return app.work.call(name, brief, "snooze")
            case "discarded":
                return app.work.call(name, brief, "discard")
            case "delayed":
                return app.work.using(delay=chance.uniform(0, 2)).call(name)
            case "grouped":
                group = f"{app.settings.seed}-{chance.randrange(4 * KEYS)}"
                task = app.limited if chance.random() < 0.1 else app.work
                grouped = task.using(group=group, queue="gated")
                return grouped.call(name, gated, sometimes_failing, key)
            case "limited":
                return app.limited.call(name, gated, sometimes_failing, key)
            case "rated":
                return app.rated.call(name, key=f"key-{chance.randrange(KEYS // 2)}")
            case "batched":
                return app.batched.call(name)
            case "threaded":
                return app.threaded.call(name, brief)
            case "hopeless":
                return app.hopeless.call(name, brief, "fail")
            case "fair":
                return app.fair.call(name, brief, sometimes_failing, key)
            case "apart":
                return app.apart.call(name, brief / 10)
            case "effect":
                return app.effect.call(name, 10 * brief)
        raise ValueError(sort)

    async def enqueue(self, named_calls):
        handles = await self.app.runtime.enqueue_many(call for _, call in named_calls)
        for (name, _), handle in zip(named_calls, handles, strict=True):
            self.acknowledge(name, handle)
        return handles

    def acknowledge(self, name, handle):
        self.app.ledger.write("acknowledged", name, handle.id)
        self.acknowledged += handle.outcome == "inserted"

    async def enqueue_unique(self, name):
        call = self.app.work.using(unique=Unique(key=name, states=list(State))).call(name, 0.01)
        await asyncio.gather(*(self.bearing_outages(self.enqueue([(name, call)])) for _ in "ab"))

    async def enqueue_tree(self, name):
        sorts = ("plain", "failing", "limited")
        children = [self.call(sort, f"{name}-{sort}") for sort in sorts]
        (root,) = await self.enqueue([(name, self.app.work.call(name).with_children(children))])
        self.app.ledger.write("children", root.id, len(children))

    async def enqueue_graph(self, name):
        """A diamond, below a job that may be finishing just now, or may be discarded."""
        work, first = self.app.work, self.random.choice(["plain", "failing", "discarded"])
        (top,) = await self.enqueue([(name, self.call(first, name))])
        left, right, bottom = names = [f"{name}-{part}" for part in ("left", "right", "bottom")]
        sides = [
            self.call("limited", left).using(after=top),
            self.call("failing", right).using(after=top, after_failure="run"),
        ]
        # Written first, since the jobs may be stored though the reply is lost.
        self.app.ledger.write("after", left, [name], "cancel")
        self.app.ledger.write("after", right, [name], "run")
        self.app.ledger.write("after", bottom, [left, right], "cancel")
        calls = [*sides, work.using(after=sides).call(bottom)]
        await self.enqueue(list(zip(names, calls, strict=True)))

    async def enqueue_flow(self, name):
        """Its signal races with its timeout, or is all that can end its wait."""
        timeout = self.random.choice([None, self.random.uniform(0.01, 0.1)])
        call = self.app.flow.using(unique=Unique(key=name, states=list(State))).call(name, timeout)
        (handle,) = await self.insisting(lambda: self.enqueue([(name, call)]))
        await asyncio.sleep(self.random.uniform(0, 0.1))
        with contextlib.suppress(JobStateError):
            await self.insisting(lambda: handle.signal("go", name, key="once"))

    async def enqueue_tally(self, name):
        """The first signal is kept. The others race with starts, continues and ends."""
        flow, start = self.app.tally.by_key(name=name), self.app.tally.call(name)
        for n, options in enumerate([{}, *[{"start": start}] * 3]):
            value = f"{name}-{n}"
            await self.insisting(partial(flow.signal, "add", value, key=value, **options))
            self.app.ledger.write("told", value)
            await asyncio.sleep(self.random.uniform(0, 0.03))
        with contextlib.suppress(TimeoutError):
            reply = await flow.ask("add", f"{name}-asked", str, 0.3, start=start)
            self.app.ledger.write("told", f"{name}-asked")
            self.app.ledger.write("told", reply)

    async def enqueue_talk(self, name):
        (handle,) = await self.enqueue([(name, self.app.talk.call(name, 3))])
        self.readers.add(reader := asyncio.create_task(self.read(handle)))
        reader.add_done_callback(self.readers.discard)

    async def read(self, handle):
        """A live reader, which goes on through every fault."""
        shown = []
        async for item in handle.stream(str):
            shown = [i for i in shown if i.step != item.step] if item.reset else [*shown, item]
        self.app.ledger.write("shown", handle.id, [item.value for item in shown])

    async def follow_for_ever(self):
        """One flow that never ends, and a reader that never leaves it."""
        handle = await self.insisting(lambda: self.app.endless.enqueue("endless"))
        while True:
            with contextlib.suppress(NotFound):  # its cursor has been pruned
                async for _ in handle.stream():
                    pass

    async def enqueue_saga(self, name):
        """A cancel or a deadline races with its steps."""
        end = self.random.choice(["complete", "discard", "cancel", "deadline"])
        deadline = self.random.uniform(0.01, 0.3) if end == "deadline" else None
        (handle,) = await self.enqueue(
            [(name, self.app.saga.using(deadline=deadline).call(name, end))]
        )
        if end == "cancel":
            await asyncio.sleep(self.random.uniform(0, 0.15))
            self.app.ledger.write("cancelling", handle.id)
            await handle.cancel()

    async def insisting(self, action):
        while True:
            with contextlib.suppress(*self.outages):
                return await action()
            await asyncio.sleep(0.1)

    async def enqueue_expiring(self, name):
        """A paused job must expire. For any other, the deadline races with the claim."""
        options = {"expires": self.random.uniform(0.001, 0.1), "paused": self.random.random() < 0.3}
        await self.enqueue([(name, self.app.work.using(**options).call(name, 0.01, "in time"))])

    async def enqueue_cancelled(self, name):
        seconds = self.random.uniform(0, 0.05)
        (handle,) = await self.enqueue([(name, self.app.work.call(name, seconds))])
        await asyncio.sleep(0.02)
        self.app.ledger.write("cancelling", handle.id)
        with contextlib.suppress(JobNotFound):  # the checker reports it
            if (await handle.cancel()).state != State.COMPLETED:
                self.app.ledger.write("cancelled", handle.id)

    async def enqueue_transactional(self, name):
        commit = self.random.random() < 0.5

        def transaction():
            with contextlib.closing(self.app.connect()) as tx:
                handle = self.app.work.using(tx=tx).enqueue_sync(name)
                tx.commit() if commit else tx.rollback()
            return handle

        handle = await asyncio.to_thread(transaction)
        self.acknowledge(name, handle) if commit else self.app.ledger.write("rolled back", name)


async def main():
    app = Application()
    async with app.runtime:
        await Producer(app).run(asyncio.create_task(told_to_stop()))


if __name__ == "__main__":
    asyncio.run(main())
