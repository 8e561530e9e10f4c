"""A job that is sent by name, from a process that lacks its task, has that task's options."""

import asyncio
import json
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import msgspec
import pydantic
import pytest

from queue_runtime import Call, Context, Tasks, Unique
from tests.support.command_line import command_line
from tests.support.waiting import eventually

tasks = Tasks()


@tasks.task(
    aliases=["bill"],
    queue="billing",
    priority=3,
    max_attempts=1,
    expires=600,
    unique=Unique(by=["order"]),
    fair_by="tenant",
)
async def charge(order: int, tenant: str = "acme") -> None:
    raise ValueError("declined")


def options_of(job):
    expiry = job.start_by and round((job.start_by - job.run_at).total_seconds())
    return job.kind, job.queue, job.priority, job.max_attempts, expiry, job.fair_key, job.is_unique


DECLARED = ("charge", "billing", 3, 1, 600, "acme", True)


@pytest.fixture
def stranger(db):
    return db.runtime()


@pytest.fixture
async def published(runtime):
    runtime.include(tasks)
    await runtime.work(until_idle=True)
    return runtime


@pytest.mark.usefixtures("published")
async def test_it_has_the_options_that_a_worker_published_unless_it_gives_its_own(db, stranger):
    plain = await stranger.enqueue(Call("charge", {"order": 1}))
    with closing(db.connect()) as tx:
        by_alias = stranger.enqueue_sync(Call("bill", {"order": 2}), tx=tx)
        tx.commit()
    assert [options_of(await job.job()) for job in (plain, by_alias)] == [DECLARED] * 2
    own = {"queue": "default", "priority": 0, "max_attempts": 20}
    none = dict.fromkeys(["expires", "fair_key", "unique"])
    job = await stranger.enqueue(Call("charge", {"order": 1}, **own, **none))
    assert options_of(await job.job()) == ("charge", "default", 0, 20, None, None, False)


async def test_the_command_line_needs_no_app(db, published):
    first = await charge.enqueue(7)
    receipts = [
        await asyncio.to_thread(command_line, db.url, "enqueue", "charge", args, "--json")
        for args in ('{"order": 7}', '{"order": 8}')
    ]
    duplicate, new = (json.loads(receipt.stdout) for receipt in receipts)
    assert (duplicate["id"], duplicate["outcome"]) == (first.id, "duplicate")
    await published.work(until_idle=True)
    job = await published.jobs.get(new["id"])
    assert (job.state, job.attempt) == ("discarded", 1)


async def test_a_child_and_a_schedules_tick_have_them_too(published, stranger):
    @stranger.task(context=True)
    async def checkout(ctx: Context) -> None:
        await ctx.gather("pay", [Call("charge", {"order": 1})])

    await checkout.enqueue()
    await stranger.work(until_idle=True)
    await stranger.schedules.put("monthly", Call("charge", {"order": 2}), cron="@monthly")
    await stranger.schedules.trigger("monthly")
    child, tick = await published.jobs.list(kinds=["charge"])
    assert (options_of(child), options_of(tick)) == ((*DECLARED[:-1], False), DECLARED)


async def test_jobs_sent_before_the_first_worker_get_them_when_it_starts(runtime, stranger):
    calls = [Call("charge", {"order": order}, group="g") for order in (1, 1, 2)]
    first, duplicate, _ = await stranger.enqueue_many(calls)
    await stranger.work(until_idle=True)  # it gives the group's turn in the wrong queue
    runtime.include(tasks)
    await runtime.work(until_idle=True, repair=False)
    jobs = await runtime.jobs.list()
    assert [(job.queue, job.state, job.attempt) for job in jobs] == [
        ("billing", "discarded", 1),
        ("billing", "cancelled", 0),
        ("billing", "discarded", 1),
    ]
    assert f"duplicate of job {first.id}" in (await duplicate.job()).errors[-1].message


async def test_of_debounced_jobs_sent_before_the_first_worker_the_last_runs(runtime, stranger):
    await stranger.enqueue_many(Call("save", {"n": n}) for n in range(600))
    runtime.task(lambda n: n, name="save", unique=Unique(key="doc", replace=True))
    await runtime.work(until_idle=True)
    assert [job.result for job in await runtime.jobs.list(states=["completed"])] == [599]


async def test_the_options_of_a_canary_go_when_it_does(db, stranger):
    def version(priority):
        runtime = db.runtime()
        runtime.task(lambda: None, name="ping", priority=priority)
        return runtime.worker(poll_interval=0.02)

    async def priority():
        return (await (await stranger.enqueue(Call("ping", paused=True))).job()).priority

    async def is_restored():
        return await priority() == 1

    async with version(1), stranger:
        async with version(2):
            assert await priority() == 2
        await eventually(is_restored)


@dataclass
class Line:
    price: Decimal
    tags: set[str] = field(default_factory=lambda: {"b", "a"})


class Address(msgspec.Struct, rename="camel", tag=True):
    post_code: str
    floor: int = 0


class Customer(pydantic.BaseModel):
    id: UUID = pydantic.Field(alias="customerId")
    since: datetime | None = None


NOON = datetime(2026, 1, 5, 12, tzinfo=UTC)
ID = UUID(int=0xABC)
SAME_KEYS = [
    (Decimal, Decimal("1.5"), "1.50"),
    (float, 2.0, 2),
    (datetime | None, NOON, "2026-01-05T13:00:00+01:00"),
    (timedelta, timedelta(seconds=90), "PT1M30S"),
    (frozenset[int], frozenset({1, 2, 10}), [10, 2, 1, 2]),
    (dict[str, Decimal], {"a": Decimal(10)}, {"a": "1e1"}),
    (list[Line], [Line(Decimal(1))], [{"price": "1.0"}]),
    (Address, Address("N1"), {"postCode": "N1"}),
    (Customer, Customer(customerId=ID), {"customerId": str(ID).upper()}),
]


async def test_a_unique_key_is_the_one_that_the_task_gives(runtime, stranger):
    for number, (annotation, _, _) in enumerate(SAME_KEYS):

        async def handler(value: annotation, note: Decimal = Decimal("1.0")) -> None: ...

        runtime.task(handler, name=f"task {number}", unique=Unique())

    @runtime.batch(unique=Unique(by=["price"]))
    async def lines(items: list[Line]) -> None: ...

    await runtime.work(until_idle=True)
    cases = [(f"task {n}", "value", *values) for n, (_, *values) in enumerate(SAME_KEYS)]
    async with stranger:
        for kind, name, typed, plain in [*cases, ("lines", "items", Line(1), {"price": "1.00"})]:
            first = await runtime.enqueue(Call(kind, {name: typed}))
            assert (await stranger.enqueue(Call(kind, {name: plain}))).id == first.id, plain


async def test_arguments_that_give_no_key_are_left_for_the_worker_to_refuse(published, stranger):
    job = await stranger.enqueue(Call("charge", {"odrer": 1}))
    await published.work(until_idle=True)
    assert "odrer" in (await job.job()).errors[-1].message
