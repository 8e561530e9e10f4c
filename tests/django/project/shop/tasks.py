import asyncio
import sys

from django.db import connection, transaction

from queue_runtime import ConcurrencyLimit, Constant, Context, Unique
from queue_runtime.django import runtime
from queue_runtime.django.tasks_framework import framework
from shop.models import Order

task = framework().task


def mark(pk: int, state: str) -> str:
    with transaction.atomic():  # it reads and then writes, which SQLite must be ready for
        order = Order.objects.get(pk=pk)
        order.state = state
        order.save()
    return state


@runtime.task(backoff=Constant(0.05))
def ship(pk: int) -> str:
    return mark(pk, "shipped")


@runtime.task(backoff=Constant(0.05))
async def ship_async(pk: int) -> str:
    async for order in Order.objects.filter(pk=pk).aiterator():
        assert order.pk == pk
    await Order.objects.filter(pk=pk).aupdate(state="shipped")
    return "shipped"


@runtime.task(context=True, backoff=Constant(0.05))
async def ship_in_steps(ctx: Context, pk: int) -> str:
    """It holds a connection when its step needs one."""
    await Order.objects.aget(pk=pk)
    return await ctx.step("ship", mark, pk, "shipped")


@runtime.task(context=True)
async def ship_all(ctx: Context) -> int:
    calls = [ship.call(pk) async for pk in Order.objects.values_list("pk", flat=True)]
    return len(await ctx.gather("orders", calls))


@runtime.task(context=True, backoff=Constant(0.05))
def ship_once(ctx: Context, pk: int) -> None:
    with transaction.atomic():
        mark(pk, "shipped")
        ctx.complete(tx=connection)


@runtime.task(max_attempts=1)
def reorder(regret: bool) -> None:
    with transaction.atomic():
        ship.enqueue_sync(Order.objects.create().pk)
        if regret:
            raise LookupError("regret")


@runtime.task
def ship_after_commit(pk: int) -> None:
    with transaction.atomic():
        transaction.on_commit(lambda: ship.enqueue_sync(pk))


@runtime.task(max_attempts=2, backoff=Constant(60))
def duplicate(pk: int) -> None:
    Order.objects.create(pk=pk)


@runtime.task(unique=Unique(), limits=[ConcurrencyLimit("counting", 1)])
def count() -> int:
    return Order.objects.count()


runtime.schedule("count", count.call(), cron="0 3 1 1 *")


@task(priority=5)
def add(a, b=0):
    return a + b


@task(queue_name="mail")
async def state_of(pk):
    await asyncio.sleep(0)
    return (await Order.objects.aget(pk=pk)).state


@task
def echo(*args, **kwargs):
    return args, kwargs


@task
def find(pk):
    return Order.objects.get(pk=pk)


@task(takes_context=True, backend="patient")
def second_try(context):
    if context.attempt == 1:
        raise ValueError("not\nyet")
    return [context.attempt, context.task_result.id, context.task_result.status]


@task(backend="hasty")
async def too_slow():
    await asyncio.Event().wait()


@task
def leave():
    sys.exit(3)


@task
def too_large():
    return "x" * 17 * 2**20


mails = []


def book(state: str) -> int:
    return Order.objects.create(state=state).pk


@runtime.task(context=True, backoff=Constant(0))
def book_in_atomic(ctx: Context) -> None:
    with transaction.atomic():
        ctx.step_sync("mail", mails.append, "mail")
        ctx.step_sync("book", book, "booked")
        assert ctx.job.attempt > 1


@runtime.task(context=True)
@transaction.atomic
def sleep_in_atomic(ctx: Context) -> None:
    ctx.step_sync("book", book, "slept")
    ctx.sleep_sync("nap", 0.01)


@runtime.task(context=True, backoff=Constant(0))
async def book_once(ctx: Context) -> None:
    def book_and_fail_once() -> None:
        book("once")
        assert ctx.job.attempt > 1

    await ctx.using(tx=transaction.atomic()).step("book", book_and_fail_once)
    assert ctx.job.attempt > 2


@runtime.task(context=True, backoff=Constant(0))
async def outlive(ctx: Context) -> None:
    has_ended = asyncio.Event()

    async def slow() -> None:
        await Order.objects.acreate(state="outlived")
        await has_ended.wait()
        await asyncio.sleep(0.02)
        await Order.objects.acount()

    async def flaky() -> None:
        assert ctx.job.attempt > 1

    try:
        await asyncio.gather(ctx.step("slow", slow), ctx.step("flaky", flaky))
    finally:
        has_ended.set()


def check_flows(drain) -> None:
    """The same must come of them in a worker and in the harness."""
    mails.clear()
    flows = [book_in_atomic, book_once, outlive, sleep_in_atomic]
    jobs = []
    for flow in flows:
        handle = flow.enqueue_sync()
        drain()
        jobs.append(handle.job_sync())
    states = [job.state for job in jobs]
    assert states == ["completed"] * 3 + ["discarded"], [(j.state, j.errors[-1:]) for j in jobs]
    assert "End the transaction before the sleep" in jobs[-1].errors[0].message
    written = Order.objects.filter(state__in=["booked", "once", "outlived", "slept"])
    assert sorted(order.state for order in written) == ["booked", "once", "outlived"]
    assert len(mails) == (2 if connection.vendor == "sqlite" else 1)  # there atomic() has the lock
