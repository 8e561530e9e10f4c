"""Middleware says whose job it is, and one tenant's work never reaches another."""

import asyncio
import itertools
from contextlib import asynccontextmanager, closing, nullcontext
from contextvars import ContextVar

import pytest

from queue_runtime import (
    Call,
    ConcurrencyLimit,
    ConfigurationError,
    Context,
    Continue,
    InvalidInput,
    Middleware,
    RateLimit,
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


@tasks.task(context=True)
async def visit(ctx: Context, rounds: int = 1) -> str | None:
    await ctx.wait("leave")
    if rounds > 1:
        raise Continue(visit.using(group=ctx.job.group).call(rounds - 1))
    return ctx.job.group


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
        sizes = [2, 2, 2, 2, 1] if middleware[0].scope is None else [3, 3, 2, 2, 3]
        assert [await job.result() for job in grouped] == list(zip("aabba", sizes, strict=True))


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


async def inside(t):
    """The visits that have had their turn, and wait to leave."""
    await t.drain()
    return await t.runtime.jobs.ids(waiting_for="leave")


async def test_each_tenant_has_groups_of_its_own(serving):
    async with serving(Tenancy(), RequestIds()) as t:
        grouped = visit.using(group="customer-1")
        a1, b1, a2, b2 = [await enqueue(who, grouped, 2) for who in "abab"]
        await enqueue("a", visit.using(group="customer-10", paused=True))
        assert await inside(t) == [a1.id, b1.id]
        why = await t.runtime.jobs.explain(b2.id)
        assert str(why) == f"Job {b2.id} waits behind job {b1.id} in group 'customer-1'."
        assert await t.runtime.jobs.count(group="customer-1") == 4
        for _ in range(2):
            await a1.signal("leave")
        assert await inside(t) == [b1.id, a2.id]
        assert await a1.result(0) == "customer-1"
        with pytest.raises(InvalidInput, match="group 'customer-1', as is one of its ancestors"):
            await t.runtime.enqueue(grouped.call().with_children(grouped.call()))


@pytest.mark.parametrize("producers", ["ons", "nso"])
async def test_a_group_keeps_its_order_while_some_producers_lack_the_scope(db, serving, producers):
    """A producer is old or new, or the workers start."""
    async with serving(Tenancy()) as t, db.runtime() as old:
        await t.advance(86400)  # the old producer has the real clock, which must not be ahead
        jobs = {"a": [], "b": []}
        for producer, who in itertools.product(producers * 2, jobs):
            if producer == "s":
                await t.drain()
            elif producer == "o":
                jobs[who].append(
                    await old.enqueue(Call("visit", group="g", headers={"tenant": who}))
                )
            else:
                jobs[who].append(await enqueue(who, visit.using(group="g")))
        for pair in zip(*jobs.values(), strict=True):
            assert await inside(t) == [job.id for job in pair]
            for job in pair:
                await job.signal("leave")


async def test_a_limit_with_a_scope_has_keys_for_each_tenant_and_any_other_is_shared(db):
    runtime = db.runtime(middleware=[Tenancy()])
    credits = RateLimit("credits", 0, by="user", scope=("tenant",))
    plan = RateLimit("plan", 1, per=3600, scope=("tenant",))
    hosts = RateLimit("hosts", 1, per=3600, by="host", scope=())

    @runtime.task(limits=[credits])
    async def render(user: str, again: bool = False) -> None:
        if again:
            raise Continue(render.call(user))

    export = runtime.task(lambda: None, name="export", limits=[plan])
    fetch = runtime.task(lambda host: None, name="fetch", limits=[hosts])
    bill = runtime.task(lambda: None, name="bill", limits=[RateLimit("api", 1, per=3600)])

    async def ran(*jobs):
        await t.drain()
        return [(await job.job()).state == "completed" for job in jobs]

    async with harness(runtime, db.url) as t:
        with pytest.raises(InvalidInput, match="the form 'tenant/user', unlike 'ada'"):
            await runtime.limits.add_tokens("credits", 5, key="ada")
        await runtime.limits.add_tokens("credits", 5, key="a/b/ada")
        calls = [("b", "b/ada"), ("a/b", "ada"), ("a", "b/ada", True)]
        renders = [await enqueue(who, render, *args) for who, *args in calls]
        assert await ran(*renders) == [False, False, True]
        assert await ran(*[await enqueue(who, export) for who in "aab"]) == [True, False, True]
        assert await ran(*[await enqueue(who, fetch, "x") for who in "ab"]) == [True, False]
        assert await ran(*[await enqueue(who, bill) for who in "ab"]) == [True, False]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"by": "user"}, r"unclear whether tenants share.*scope=\('tenant',\).*scope=\(\)"),
        ({"scope": ("tennant",)}, "'tennant' in its scope, but no middleware has"),
        ({"by": "tenant"}, None),
    ],
)
async def test_a_limit_with_keys_must_say_whether_tenants_share_them(sqlite, options, error):
    runtime = sqlite.runtime(middleware=[Tenancy()])
    limits = [ConcurrencyLimit("slots", 1, **options)]
    runtime.task(lambda tenant, user: None, name="export", limits=limits)
    with pytest.raises(ConfigurationError, match=error) if error else nullcontext():
        await runtime.work(until_idle=True)
