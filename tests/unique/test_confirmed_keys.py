"""A unique job runs once, even if its producer knew less than its worker does."""

from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal

import pydantic
import pytest

from queue_runtime import Call, Middleware, ProcessPool, Tasks, Unique
from tests.support.waiting import soon


class Person(pydantic.BaseModel):
    email: str

    @pydantic.field_validator("email")
    @classmethod
    def lower(cls, email):
        return email.lower()


class Paid(pydantic.BaseModel):
    status: Literal["paid"]
    cents: int = 1


class Declined(pydantic.BaseModel):
    status: Literal["declined"]


UNPREDICTABLE = [
    (Person, {"email": "Ada@Example.com"}),
    (Paid | Declined, {"status": "paid"}),
    (Decimal | int, "1.50"),
    (date | datetime, "2026-01-01T01:00:00+01:00"),
    (pydantic.HttpUrl, "http://Example.com"),
    (tuple[Decimal, int], ["1.0", 1]),
    (Any, Decimal("1.50")),
]


@pytest.fixture
async def stranger(db):
    async with db.runtime() as stranger:
        yield stranger


@pytest.mark.parametrize("concurrency", [1, 100])
@pytest.mark.parametrize("is_first", [True, False])
async def test_a_key_that_only_the_task_can_work_out(runtime, stranger, is_first, concurrency):
    for number, (annotation, _) in enumerate(UNPREDICTABLE):

        async def handler(value: annotation) -> None: ...

        runtime.task(handler, name=str(number), unique=Unique())
    await runtime.work(until_idle=True)
    for number, (_, value) in enumerate(UNPREDICTABLE):
        for sender in (stranger, runtime) if is_first else (runtime, stranger):
            await sender.enqueue(Call(str(number), {"value": value}))
    await runtime.work(until_idle=True, concurrency=concurrency)
    ran = await runtime.jobs.list(states=["completed"])
    assert sorted(int(job.kind) for job in ran) == list(range(len(UNPREDICTABLE)))
    for job in await runtime.jobs.list(states=["cancelled"]):
        assert (job.attempt, "a duplicate of job" in job.errors[-1].message) == (0, True)


async def test_a_job_with_no_duplicate_runs_and_then_holds_its_true_key(runtime, stranger):
    @runtime.task(unique=Unique(period=3600), max_attempts=1)
    async def greet(person: Person) -> str:
        return person.email

    await runtime.work(until_idle=True)
    job = await stranger.enqueue(Call("greet", {"person": {"email": "ADA"}}))
    await runtime.work(until_idle=True)
    assert (await job.result(), (await greet.enqueue(Person(email="ada"))).id) == ("ada", job.id)


async def test_the_later_of_two_debounced_calls_runs_last(runtime, stranger):
    saved = []

    @runtime.task(unique=Unique(by=["person"], replace=True))
    async def save(person: Person, version: int) -> None:
        saved.append(version)

    await runtime.work(until_idle=True)
    await save.using(queue="unserved").enqueue(Person(email="ada"), 1)
    await stranger.enqueue(Call("save", {"person": {"email": "ADA"}, "version": 2}))
    await runtime.work(until_idle=True)
    await stranger.enqueue(Call("save", {"person": {"email": "ADA"}, "version": 3}))
    await save.enqueue(Person(email="ada"), 4)
    await runtime.work(until_idle=True, concurrency=1)
    assert saved == [2, 4]


@pytest.mark.parametrize("is_published", [True, False])
async def test_what_runs_after_a_duplicate_runs_after_the_holder(runtime, stranger, is_published):
    @runtime.task(unique=Unique())
    async def greet(person: Person) -> str:
        return person.email

    @runtime.task(context=True)
    async def report(ctx) -> list:
        return [job.value for job in await ctx.dependencies()]

    if is_published:
        await runtime.work(until_idle=True)
    await greet.enqueue(Person(email="ada"))
    email = "ADA" if is_published else "ada"
    duplicate = await stranger.enqueue(Call("greet", {"person": {"email": email}}))
    dependant = await report.using(after=duplicate).enqueue()
    await stranger.work(until_idle=True)  # the dependant begins to watch it
    await runtime.work(until_idle=True, repair=False)
    assert (await dependant.result(0), (await duplicate.job()).state) == (["ada"], "cancelled")


in_a_process = Tasks()


@in_a_process.task(process=True, unique=Unique())
def halve(amount: Decimal | int) -> str:
    return str(amount / 2)


async def test_a_job_that_is_released_gives_its_child_process_back(runtime, stranger):
    runtime.include(in_a_process)
    async with runtime.worker(process_pool=ProcessPool(size=1)):
        jobs = await stranger.enqueue_many(Call("halve", {"amount": n}) for n in ("1.50", 4))
        assert [await soon(job.result()) for job in jobs] == ["0.75", "2.0"]


async def test_a_calls_own_unique_counts_the_tasks_defaults(runtime, stranger):
    task = runtime.task(lambda a, b=1: None, name="plain")
    await task.using(unique=Unique()).enqueue(0)
    await stranger.enqueue(Call("plain", {"a": 0}, unique=Unique()))
    await runtime.work(until_idle=True)
    assert await runtime.jobs.count(states=["completed"]) == 1


async def test_a_default_that_could_be_a_secret_is_not_stored(db, runtime, stranger):
    more, person = {"opensesame": True}, Person(email="hunter")

    @runtime.task(unique=Unique())
    async def pull(
        feed: int,
        word: str = "swordfish",
        via: str = "sk-4f9Qx",
        to: tuple = ("ftp://a:b@c",),
        code: int = 48213,
        more: dict = more,
        person: Person = person,
    ) -> None: ...

    @runtime.task(unique=Unique())
    async def push(feed: int, mode: Literal["full", "quick"] = "full", size: int = 500) -> None: ...

    await runtime.work(until_idle=True)
    stored = str(db.sql("SELECT * FROM queue_runtime_tasks"))
    defaults = ("swordfish", "4f9Qx", "a:b@c", "48213", "opensesame", "hunter", "full")
    assert [text for text in defaults if text in stored] == ["full"]
    assert (await push.enqueue(1)).id == (await stranger.enqueue(Call("push", {"feed": 1}))).id
    await pull.enqueue(1)
    await stranger.enqueue(Call("pull", {"feed": 1}))
    await runtime.work(until_idle=True)
    assert await runtime.jobs.count(kinds=["pull"], states=["completed"]) == 1


def version(db, name, *aliases):
    runtime = db.runtime()
    return runtime, runtime.task(lambda a: a, name=name, aliases=aliases, unique=Unique())


async def test_a_rename_takes_one_deploy(db):
    (before, old), (after, new) = version(db, "old"), version(db, "new", "old")
    async with before, after:
        await new.enqueue(1)
        await old.enqueue(1)  # no worker has told it of the new name
        await before.work(until_idle=True)
        await after.work(until_idle=True)
        assert await after.jobs.count(states=["completed"]) == 1

        await before.work(until_idle=True)  # a restart during the deploy
        first = await new.enqueue(2)
        assert (await old.enqueue(2)).id == first.id
        duplicate, other = await before.enqueue_many([old.call(2), old.call(3)])
        assert (duplicate.id, other.outcome) == (first.id, "inserted")
        assert (await old.enqueue(4)).outcome == "inserted"


async def test_a_name_that_is_no_longer_an_alias_has_its_own_keys(db):
    (_, old), (after, _), (last, new) = (
        version(db, "old"),
        version(db, "new", "old"),
        version(db, "new"),
    )
    await after.work(until_idle=True)
    await last.work(until_idle=True)
    assert (await new.enqueue(1)).id != (await old.enqueue(1)).id


async def test_a_producer_whose_middleware_has_no_scope_yet_repeats_no_job(db):
    class Tenancy(Middleware):
        scope = ("tenant",)

    before, after = db.runtime(), db.runtime(middleware=[Tenancy()])
    old, new = (r.task(lambda: None, name="report", unique=Unique()) for r in (before, after))
    for task, tenant in [(new, "a"), (old, "a")]:
        await task.using(headers={"tenant": tenant}).enqueue()
    await after.work(until_idle=True)
    await old.using(headers={"tenant": "b"}).enqueue()
    await after.work(until_idle=True)
    ran = await after.jobs.list(states=["completed"])
    assert [job.headers["tenant"] for job in ran] == ["a", "b"]


def fail():
    raise ValueError


@pytest.mark.parametrize("action", ["retry", "clone"])
async def test_a_job_that_was_cancelled_when_the_first_worker_started(runtime, stranger, action):
    job = await stranger.enqueue(Call("fail"))
    await job.cancel()
    runtime.task(fail, max_attempts=1, unique=Unique())
    async with runtime.worker() as worker:
        again = await getattr(stranger.jobs, action)(job.id)
        await worker.wait(until_idle=True)
    again = await runtime.jobs.get(again.id)
    assert (again.state, again.attempt, again.is_unique) == ("discarded", 1, True)


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_a_job_that_commits_after_the_first_worker_has_started(db, runtime, stranger):
    runtime.task(fail, max_attempts=1)
    with closing(db.connect()) as tx:
        job = stranger.enqueue_sync(Call("fail"), tx=tx)
        async with runtime.worker() as worker:
            tx.commit()
            await worker.wait(until_idle=True)
    assert (await job.job()).state == "discarded"
