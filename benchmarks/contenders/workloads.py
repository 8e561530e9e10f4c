"""The tasks of queue-runtime's scenarios.

Each function registers its tasks, and returns the main one with a function from a job's number
to its call.
"""

import asyncio
import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from benchmarks.tally import SPARE, tally
from queue_runtime import Call, ConcurrencyLimit, Constant, Context, RateLimit, Unique

STEPS = 5


async def noop(number: int) -> None:
    tally.mark(number)


def plain(runtime):
    task = runtime.task(noop)
    return task, task.call


def kinds(runtime, count):
    tasks = [runtime.task(name=f"noop_{index}")(noop) for index in range(count)]
    return tasks[0], lambda number: tasks[number % count].call(number)


def threads(runtime):
    @runtime.task
    def blocking(number: int) -> None:
        tally.mark(number)

    return blocking, blocking.call


def unique(runtime):
    task = runtime.task(noop, unique=Unique())
    return task, task.call


def unkept(runtime):
    task = runtime.task(noop, keep=0)
    return task, task.call


def failing(runtime):
    logging.getLogger("queue_runtime").disabled = True  # a log's cost is that of its formatter

    @runtime.task(max_attempts=1)
    async def fail(number: int) -> None:
        tally.mark(number)
        raise ValueError(number)

    return fail, fail.call


def progress(runtime):
    @runtime.task(context=True)
    async def report(ctx: Context, number: int) -> None:
        tally.mark(number)
        await ctx.progress(1, 2)

    return report, report.call


async def same(value: int) -> int:
    return value


def steps(runtime):
    @runtime.task(context=True)
    async def flow(ctx: Context, number: int) -> None:
        tally.mark(number)
        for step in range(STEPS):
            await ctx.step(f"s{step}", same, step)

    return flow, flow.call


def step_wait_step(runtime):
    @runtime.task(context=True)
    async def flow(ctx: Context, number: int) -> int:
        await ctx.step("before", same, number)
        ctx.deps(number)
        return await ctx.step("after", same, await ctx.wait("go", int))

    return flow, flow.call


def signalled(runtime):
    @runtime.task(context=True)
    async def flow(ctx: Context, number: int) -> None:
        await ctx.wait("go", timeout=86_400)
        tally.mark(number)

    return flow, flow.call


def beside_sleepers(runtime):
    return signalled(runtime)[0], plain(runtime)[1]


def rounds(runtime):
    child = runtime.task(same)

    @runtime.task(context=True)
    async def flow(ctx: Context, count: int) -> int:
        total = 0
        for n in range(count):
            children = await ctx.gather(f"round {n}", (child.call(1) for _ in range(20)))
            total += sum(each.value for each in children)
        return total

    return flow, flow.call


def fair(runtime, tenants):
    task = runtime.task(noop)
    return task, lambda number: task.using(fair_key=number % tenants).call(number)


def burn(number: int) -> None:
    tally.mark(number)
    sum(n * n for n in range(600_000))


def in_child(runtime, busy=False):
    task = runtime.task(burn if busy else noop, process=True)
    return task, task.call


def registered(runtime, count, queues=1):
    """Many tasks, of which only the first gets jobs."""
    tasks = [runtime.task(noop, name=f"noop_{n}", queue=f"q{n % queues}") for n in range(count)]
    return tasks[0], tasks[0].call


def groups(runtime, count):
    task = runtime.task(noop)
    return task, lambda number: task.using(group=f"group:{number % count}").call(number)


def loose_limits(runtime, tenants):
    """A concurrency limit and a rate limit on every job, both too high to be reached."""
    slots = ConcurrencyLimit("slots", 1_000, by="tenant")
    rate = RateLimit("rate", 1_000_000, per=1, burst=1_000_000, by="tenant")

    @runtime.task(limits=[slots, rate])
    async def limited(number: int, tenant: int) -> None:
        tally.mark(number)

    return limited, lambda number: limited.call(number, number % tenants)


def steady_rate(runtime, rate):
    task = runtime.task(noop, limits=[RateLimit("api", rate, burst=1)])
    return task, task.call


def one_at_a_time(runtime):
    task = runtime.task(noop, limits=[ConcurrencyLimit("one", 1)])
    return task, task.call


def heavy(runtime):
    @runtime.task
    async def weighty(number: int, payload: str) -> None:
        tally.mark(number)

    return weighty, lambda number: weighty.call(number, "x" * 15 * 2**20)


def many_runs(runtime):
    """Here the number is the count of children, which no worker runs."""

    @runtime.task(context=True)
    async def flow(ctx: Context, count: int) -> None:
        runs = (ctx.run(f"run {n}", Call("elsewhere")) for n in range(count))
        await asyncio.gather(*runs, return_exceptions=True)

    return flow, flow.call


def stuck_tenant(runtime, tenants):
    """One job at a time per tenant. The spare job has a tenant of its own, and never returns."""

    @runtime.task(limits=[ConcurrencyLimit("slots", 1, by="tenant")])
    async def limited(number: int, tenant: int) -> None:
        tally.mark(number)
        if number == SPARE:
            await asyncio.Event().wait()

    return limited, lambda number: limited.call(number, -1 if number == SPARE else number % tenants)


def batches(runtime, size):
    @runtime.batch(size=size)
    async def together(numbers: list[int]) -> None:
        for number in numbers:
            tally.mark(number)

    return together, together.call


@dataclass
class Line:
    sku: str
    description: str
    quantity: int
    price: Decimal


@dataclass
class Order:
    id: UUID
    placed_at: datetime
    lines: list[Line]


def mix(runtime, fail_every):
    """About 1 KB of typed arguments, 10 ms of waiting, and first attempts that fail."""
    lines = [
        Line(f"SKU-{i:06}", "A thing that somebody ordered", i, Decimal("19.99")) for i in range(10)
    ]

    @runtime.task(backoff=Constant(0))
    async def fulfil(number: int, order: Order) -> Decimal:
        tally.mark(number)
        await asyncio.sleep(0.01)
        if number % fail_every == 0 and tally.runs[number] == 1:
            raise ConnectionError("the warehouse did not answer")
        return sum(line.price * line.quantity for line in order.lines)

    return fulfil, lambda number: fulfil.call(
        number, Order(UUID(int=number), datetime.now(UTC), lines)
    )


def tree(runtime):
    """Here the number is the count of children. The parent adds up their results."""

    @runtime.task
    async def part(number: int) -> int:
        tally.mark(number)
        return number

    @runtime.task(context=True)
    async def total(ctx: Context) -> int:
        return sum(child.value for child in await ctx.children())

    return total, lambda count: total.call().with_children(map(part.call, range(count)))


def celery(runtime):
    """Celery's own code sends these jobs, so there is no call."""
    from celery import Celery

    from queue_runtime.celery import adopt

    app = Celery("bench")
    adopt(app, runtime)

    @app.task(name="total")
    def total(numbers):
        return sum(numbers)

    @app.task(name="noop")
    def noop(number):
        tally.mark(number)
        return number

    return noop, None


def emitting(runtime):
    @runtime.task(context=True)
    async def emit(ctx, items: int, gap: float = 0, when_due: bool = False) -> None:
        start = time.monotonic()
        for n in range(1, items + 1):
            if gap:
                await asyncio.sleep(start + n * gap - time.monotonic())
            await ctx.emit(start + n * gap if when_due else time.monotonic())

    return emit, emit.call
