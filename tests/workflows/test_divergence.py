"""A replay that does not match its history stops the flow, until other code or a retry comes."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from queue_runtime import Context, Middleware
from queue_runtime.testing import harness
from tests.support.transactions import application
from tests.support.waiting import soon


@pytest.fixture
def deploy(db, t):
    """Runs what is due with this handler as the task `flow`."""

    async def deploy(handler):
        async with harness(db.runtime(), db.url, now=t.now) as other:
            other.runtime.task(context=True, name="flow")(handler)
            await soon(other.drain())

    return deploy


async def diverged(t, handle):
    why, job = await t.runtime.jobs.explain(handle.id), await handle.job()
    assert (why.reason, job.state, job.attempt) == ("diverged", "pending", 0), why
    return str(why)


async def started(t, handler, *args):
    handle = await t.runtime.task(context=True, name="flow")(handler).enqueue(*args)
    await soon(t.drain())
    await handle.signal("go")
    return handle


@pytest.mark.parametrize("call", ["step", "run"])
async def test_counted_names_over_a_list_that_changes(t, done, call):
    users = ["Ada", "Bob"]

    @t.runtime.task
    async def invoice(user: str) -> None:
        done.append(user)

    async def flow(ctx: Context):
        for n, user in enumerate(users):
            with contextlib.suppress(BaseException):
                if call == "step":
                    await ctx.step(f"invoice {n}", done.append, user)
                else:
                    await ctx.run(f"invoice {n}", invoice.call(user))
            await ctx.wait(f"go {n}", signal="go")

    handle = await started(t, flow)
    users.reverse()
    await t.drain()
    assert "'invoice 0' has other arguments" in await diverged(t, handle)
    users.reverse()
    await t.drain()
    assert done == ["Ada"]
    await t.runtime.jobs.retry(handle.id)
    await t.drain()
    assert done == ["Ada", "Bob"]


async def test_a_branch_that_goes_the_other_way_shows_in_the_checks_and_calls_no_hook(db, done):
    class Hook(Middleware):
        def on_error(self, job, error):
            done.append(error)

    async def flow(ctx: Context):
        price = "night" if done else "day"
        await ctx.step(price, done.append, price)
        await ctx.wait("go")

    async with harness(db.runtime(middleware=[Hook()]), db.url) as t:
        handle = await started(t, flow)
        await t.drain()
        assert "went by way of 'day'" in await diverged(t, handle)
        assert done == ["day"]
        assert any(
            "have diverged (1 job)" in found.detail for found in await t.runtime.database.check()
        )


async def test_a_concurrent_branch_that_goes_the_other_way(t, done):
    async def flow(ctx: Context):
        has_begun = asyncio.Event()

        async def first():
            await ctx.step("first", int)
            has_begun.set()

        async def second():
            await has_begun.wait()
            price = "night" if done else "day"
            await ctx.step(price, done.append, price)

        await asyncio.gather(first(), second())
        await ctx.wait("go")

    handle = await started(t, flow)
    await t.drain()
    assert ("went by way of 'day'" in await diverged(t, handle), done) == (True, ["day"])


async def test_a_branch_that_goes_the_other_way_after_a_joined_step(db, t, done):
    async def flow(ctx: Context):
        async with application(db) as app:
            await ctx.using(tx=app.tx).step("book", int)
            await app.commit()
        price = "night" if done else "day"
        await ctx.step(price, done.append, price)
        await ctx.wait("go")

    handle = await started(t, flow)
    await t.drain()
    assert ("went by way of 'day'" in await diverged(t, handle), done) == (True, ["day"])


async def test_times_floats_and_objects_change_harmlessly(t):
    @t.runtime.task
    async def child(at: datetime, seconds: float) -> None:
        pass

    async def flow(ctx: Context):
        await ctx.step("log", lambda *_: None, datetime.now(UTC), time.time(), object())
        await ctx.run("child", child.call(datetime.now(UTC), time.time()))
        await ctx.wait("go")

    handle = await started(t, flow)
    await t.drain()
    assert (await handle.job()).state == "completed"


async def test_a_deploy_that_inserts_a_step_among_counted_names(t, done, deploy):
    def check(order):
        done.append("check")

    def charge(order):
        done.append("charge")

    async def old(ctx: Context):
        await ctx.step("step 0", charge, 7)
        await ctx.wait("go")

    async def new(ctx: Context):
        for n, fn in enumerate([check, charge]):
            await ctx.step(f"step {n}", fn, 7)
        await ctx.wait("go")

    handle = await started(t, old)
    await deploy(new)
    assert "would repeat what was stored as 'step 0'" in await diverged(t, handle)
    await deploy(old)
    assert ((await handle.job()).state, done) == ("completed", ["charge"])


async def test_a_deploy_may_add_remove_reorder_and_change_calls(t, done, deploy):
    async def old(ctx: Context):
        for name in "abc":
            await ctx.step(name, done.append, name)
        await ctx.wait("go")

    async def new(ctx: Context):
        await ctx.sleep("new sleep", 1)
        await ctx.step("new", done.append, "new")
        await ctx.step("c", done.append, "another argument")
        await ctx.step("a", print)
        await ctx.wait("go")
        await ctx.step("d", done.append, "d")
        await ctx.sleep("again", 1)
        await ctx.step("e", done.append, "e")

    handle = await started(t, old)
    for _ in range(3):
        await deploy(new)
        await t.advance(1)
    assert ((await handle.job()).state, done) == ("completed", [*"abc", "new", "d", "e"])


@pytest.mark.parametrize("keeps_it", [True, False])
async def test_a_deploy_meets_a_timeout_that_left_its_step_running(t, done, deploy, keeps_it):
    async def flow(ctx, seconds):
        may_end = asyncio.Event()
        ship = asyncio.create_task(ctx.step("ship", may_end.wait))
        side = "confirm" if (await asyncio.wait([ship], timeout=seconds))[0] else "refund"
        may_end.set()
        await ship
        await ctx.step(side, done.append, side)
        await ctx.wait("go")

    async def old(ctx: Context):
        await flow(ctx, 0.05)

    async def new(ctx: Context):
        await flow(ctx, 600 if keeps_it else None)

    handle = await started(t, old)
    await deploy(new)
    assert done == ["refund"]
    if keeps_it:
        assert (await handle.job()).state == "completed"
    else:
        assert "went by way of 'refund'" in await diverged(t, handle)


@dataclass
class Receipt:
    reference: str


async def test_a_result_that_no_longer_decodes_cannot_be_caught(t, done, deploy):
    async def charge() -> Receipt:
        return Receipt("")

    async def old(ctx: Context):
        await ctx.step("charge", dict)
        await ctx.wait("go")

    async def new(ctx: Context):
        try:
            await ctx.step("charge", charge)
        except Exception:
            done.append("declined")

    handle = await started(t, old)
    await deploy(new)
    assert "result of 'charge' no longer decodes" in await diverged(t, handle)
    assert done == []


async def test_a_deploy_that_drops_an_argument_keeps_the_flows_in_flight(t, deploy):
    async def old(ctx: Context, coupon: str):
        await ctx.wait("go")

    async def new(ctx: Context):
        await ctx.wait("go")

    handle = await started(t, old, "SALE")
    await deploy(new)
    assert "arguments do not decode" in await diverged(t, handle)
    await deploy(old)
    assert (await handle.job()).state == "completed"


async def test_a_name_with_another_kind_of_call(t, deploy):
    async def old(ctx: Context):
        await ctx.step("it", int)
        await ctx.wait("go")

    async def new(ctx: Context):
        await ctx.gather("it", [])

    handle = await started(t, old)
    await deploy(new)
    assert "was a step in an earlier run" in await diverged(t, handle)


@pytest.mark.parametrize("read", [lambda e: e.card.kind, lambda e: getattr(e, "card", None)])
async def test_a_missing_detail_of_a_stored_error(t, read):
    class Card:
        kind = "debit"

    class Declined(Exception):
        card = None

    async def charge():
        error = Declined()
        error.card = Card()
        raise error

    async def flow(ctx: Context):
        try:
            await ctx.step("charge", charge)
        except Declined as error:
            with contextlib.suppress(Exception):
                read(error)
        await ctx.wait("go")

    handle = await started(t, flow)
    await t.drain()
    assert "read card of the error of step 'charge'" in await diverged(t, handle)


@pytest.mark.parametrize("change", ["delete", "retry"])
async def test_children_that_are_not_as_the_handler_saw_them(t, done, change):
    @t.runtime.task(max_attempts=1)
    async def part() -> None:
        done.append("part")
        assert len(done) > 1

    async def flow(ctx: Context):
        await ctx.gather("parts", [part.call()])
        await ctx.wait("go")

    handle = await t.runtime.task(context=True)(flow).enqueue()
    await t.drain(raise_errors=False)
    (child,) = await t.runtime.jobs.list(kinds=[part.name])
    await getattr(t.runtime.jobs, change)(child.id)
    await handle.signal("go")
    await t.drain()
    assert "from_step='parts'" in await diverged(t, handle)
