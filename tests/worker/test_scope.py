"""Middleware says whose job it is, and one tenant's work never reaches another."""

import asyncio
import itertools
from contextlib import asynccontextmanager, closing
from contextvars import ContextVar

import pytest

from queue_runtime import (
    Call,
    ConfigurationError,
    InvalidInput,
    Middleware,
    Runtime,
    Tasks,
    Unique,
)
from queue_runtime.testing import harness

tenant = ContextVar("tenant", default="nobody")
numbers = itertools.count()
tasks = Tasks()


class Silent(Middleware):
    """It also sets a trace context, which differs for each job."""

    def on_enqueue(self, call):
        own = {"tenant": tenant.get(), "traceparent": str(next(numbers))}
        return call.using(headers=call.headers | own)

    async def around(self, ctx, call_next):
        tenant.set(ctx.job.headers.get("tenant", "nobody"))
        return await call_next()


class Tenancy(Silent):
    scope = ("tenant",)


class RequestIds(Middleware):
    scope = ()

    def on_enqueue(self, call):
        return call.using(headers=call.headers | {"request": str(next(numbers))})


@tasks.batch(size=10)
async def index(items: list[int]) -> list[tuple[str, int]]:
    return [(tenant.get(), len(items))] * len(items)


@tasks.task(unique=Unique())
async def report() -> str:
    return tenant.get()


@pytest.fixture
def serving(db):
    @asynccontextmanager
    async def serving(*middleware):
        runtime = db.runtime(middleware=middleware)
        runtime.include(tasks)
        async with harness(runtime, db.url) as t:
            yield t

    return serving


async def enqueue(who, task, *args):
    tenant.set(who)
    try:
        return await task.enqueue(*args)
    finally:
        tenant.set("nobody")


@pytest.mark.parametrize("middleware", [[Silent()], [Tenancy(), RequestIds()]], ids=len)
async def test_a_batch_has_the_items_of_one_tenant(serving, middleware):
    async with serving(*middleware) as t:
        loose = [await enqueue(who, index, 0) for who in "ababa"]
        await t.drain()
        grouped = [await enqueue(who, index.using(group="g"), 0) for who in "aabba"]
        await t.drain()
        assert [await job.result() for job in loose] == [(w, 3 - (w == "b")) for w in "ababa"]
        assert [await job.result() for job in grouped] == [
            *[("a", 2)] * 2,
            *[("b", 2)] * 2,
            ("a", 1),
        ]


async def test_more_tenants_than_slots_all_get_their_batches(serving):
    async with serving(Tenancy()) as t:
        jobs = [await enqueue(who, index, 0) for who in "abcde" * 2]
        await t.drain(concurrency=2)
        assert [(await job.result())[0] for job in jobs] == list("abcde" * 2)


async def test_each_tenant_has_unique_keys_of_its_own(serving):
    async with serving(Tenancy(), RequestIds()) as t:
        jobs = [await enqueue(who, report) for who in "abab"]
        assert [job.outcome for job in jobs] == ["inserted"] * 2 + ["duplicate"] * 2
        await t.drain()
        assert [await job.result() for job in jobs] == list("abab")


@pytest.mark.parametrize("unique", [Unique(), Unique(replace=True)], ids=["plain", "debounced"])
async def test_without_a_scope_another_tenants_duplicate_is_refused(serving, unique):
    async with serving(RequestIds(), Silent()) as t:
        first = await enqueue("a", report.using(unique=unique))
        assert (await enqueue("a", report.using(unique=unique))).id == first.id
        with pytest.raises(InvalidInput, match=r"header 'tenant' differs.*scope = \('tenant',\)"):
            await enqueue("b", report.using(unique=unique))
        await t.drain()
        assert await first.result() == "a"


async def test_that_refusal_holds_in_a_race_and_stores_nothing_in_a_transaction(db, serving):
    async with serving(Silent()) as t:
        racing = [enqueue(who, report) for who in "abc"]
        results = await asyncio.gather(*racing, return_exceptions=True)
        assert sorted(isinstance(result, InvalidInput) for result in results) == [False, True, True]
        with closing(db.connect()) as tx:
            with pytest.raises(InvalidInput, match="differs"):
                t.runtime.enqueue_many_sync([index.call(1), report.call()], tx=tx)
            tx.commit()
        assert await t.runtime.jobs.count() == 1


async def test_a_key_from_before_the_scope_still_holds_for_its_own_tenant(serving):
    async with serving(Silent()):
        first = await enqueue("a", report)
    async with serving(Tenancy()):
        assert (await enqueue("a", report)).id == first.id
        assert (await enqueue("b", report)).outcome == "inserted"


async def test_a_job_sent_by_name_is_keyed_by_the_workers_scope(db, serving):
    async with serving(Tenancy()) as t:
        await t.drain()
        first = await enqueue("a", report)
        calls = [Call("report", headers={"tenant": who}) for who in "ab"]
        same, other = await db.runtime().enqueue_many(calls)
        assert (same.id, other.outcome) == (first.id, "inserted")


@pytest.mark.parametrize("middleware", [Silent(), Tenancy()], ids=["silent", "scoped"])
async def test_a_schedule_runs_as_the_tenant_that_put_it(serving, middleware):
    async with serving(middleware, RequestIds()) as t:
        for who in "ab":
            tenant.set(who)
            await t.runtime.schedules.put(who, index.call(0), every=60)
        tenant.set("nobody")
        await t.advance(60)
        await t.drain()
        jobs = await t.runtime.jobs.list()
    ran = sorted((job.result[0], job.headers) for job in jobs)
    assert ran == [(who, {"tenant": who}) for who in "ab"]


async def test_a_tenant_cannot_replace_anothers_schedule(serving):
    async with serving(Tenancy()) as t:
        tenant.set("a")
        await t.runtime.schedules.put("nightly", index.call(1), every=60)
        await t.runtime.schedules.put("nightly", index.call(2), every=60)
        tenant.set("b")
        with pytest.raises(InvalidInput, match="another tenant's"):
            await t.runtime.schedules.put("nightly", index.call(3), every=60)
        job = await (await t.runtime.schedules.trigger("nightly")).job()
    assert (job.args, job.headers) == ({"items": 2}, {"tenant": "a"})


async def test_a_unique_schedule_needs_a_scope(serving):
    async with serving(Silent()) as t:
        with pytest.raises(ConfigurationError, match="give each middleware a scope"):
            await t.runtime.schedules.put("a", report.call(), every=60)


def test_a_scope_that_is_a_string_is_refused():
    class Mistaken(Middleware):
        scope = "tenant"

    with pytest.raises(InvalidInput, match="a tuple of headers"):
        Runtime(middleware=[Mistaken()])


@pytest.mark.parametrize("middleware", [Tenancy(), Silent()])
async def test_a_key_never_reaches_another_tenants_flow(db, middleware):
    runtime = db.runtime(middleware=[middleware, RequestIds()])

    @runtime.task(context=True, unique=Unique(by=["user"]))
    async def cart(ctx, user: int) -> list:
        return [tenant.get(), await ctx.wait("add")]

    async with harness(runtime, db.url) as t:
        tenant.set("acme")
        ours = await cart.by_key(user=7).signal("other", start=cart.call(7))
        tenant.set("globex")
        if type(middleware) is Silent:
            for user in (7, 8):
                with pytest.raises(InvalidInput, match="may be another tenant's flow"):
                    await cart.by_key(user=user).signal("add", "theirs")
        else:
            assert await cart.by_key(user=7).signal("add", "theirs") is None
            await cart.enqueue(7)
            await t.drain()
            assert await runtime.by_key("cart", user=7).result(0) == ["globex", "theirs"]
        tenant.set("acme")
        await cart.by_key(user=7).signal("add", "ours")
        await t.drain()
        assert await ours.result(0) == ["acme", "ours"]
