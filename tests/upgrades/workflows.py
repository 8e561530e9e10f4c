"""An application with a flow in each kind of call, and the other features of schema version 2."""

import asyncio
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from typing import NamedTuple

from queue_runtime import (
    Call,
    Constant,
    Context,
    Discard,
    Job,
    JobFailed,
    SignalTimeout,
    StepFailed,
    Tasks,
)

tasks = Tasks()


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"declined: {code}")
        self.code = code


def _effect(ctx, name):
    """A step that was stored says so, and `ran` has the steps that ran under this code."""
    ctx.deps.ran.append(f"{ctx.job.metadata['name']}: {name}")
    return "new" if ctx.deps.upgraded else "stored"


def _broken_until_upgraded(ctx, name):
    _effect(ctx, name)
    if not ctx.deps.upgraded:
        raise Declined(51)
    return "mended"


def _step(ctx, name):
    return ctx.step(name, _effect, ctx, name)


async def _caught(ctx):
    try:
        return await ctx.step("charge", _broken_until_upgraded, ctx, "charge")
    except Declined as error:
        return error.code


@tasks.task
async def echo(value: object = None) -> object:
    return value


@tasks.task
async def hopeless() -> None:
    raise Discard


@hopeless.on_discard
async def mourn(job: Job) -> str:
    return f"mourned {job.metadata.get('name', 'a child')}"


def _later(value):
    return echo.using(queue="later").call(value)


async def sleeping(ctx):
    before = await _step(ctx, "before")
    await ctx.sleep("nap", 600)
    return [before, await _step(ctx, "after")]


async def sleeping_until(ctx):
    await ctx.sleep("nap", until=ctx.job.created_at + timedelta(minutes=10))
    return "rested"


async def waiting(ctx):
    return str(await ctx.wait("price", Decimal))


async def waiting_again(ctx):
    return [await ctx.wait("first", str, signal="early"), await ctx.wait("price", str)]


async def timing_out(ctx):
    with suppress(SignalTimeout):
        return await ctx.wait("never", timeout=600)
    return "timed out"


async def timed_out(ctx):
    with suppress(SignalTimeout):
        return await ctx.wait("first", signal="price", timeout=0)
    return ["timed out", await ctx.wait("price", str)]


async def backing_off(ctx):
    retried = ctx.using(max_attempts=2, backoff=Constant(600))
    return await retried.step("charge", _broken_until_upgraded, ctx, "charge")


async def out_of_tries(ctx):
    try:
        return await ctx.using(max_attempts=1).step("charge", _broken_until_upgraded, ctx, "charge")
    except StepFailed as failed:
        await ctx.sleep("nap", 600)
        return failed.__cause__.code


async def caught_and_sleeping(ctx):
    code = await _caught(ctx)
    await ctx.sleep("nap", 600)
    return code


async def caught_and_gathering(ctx):
    code = await _caught(ctx)
    (child,) = await ctx.gather("parts", [_later(1)])
    return [code, child.value]


async def caught_and_failing(ctx):
    code = await _caught(ctx)
    return [code, await ctx.step("ship", _broken_until_upgraded, ctx, "ship")]


async def gathering_again(ctx):
    first = await ctx.gather("first", [echo.call(1), echo.call(2)])
    between = await _step(ctx, "between")
    second = await ctx.gather("second", [echo.call(3), _later(4)])
    return [between, *(child.value for child in first + second)]


async def running(ctx):
    with suppress(JobFailed):
        await ctx.run("doomed", hopeless.call())
    return await ctx.run("child", _later(5))


async def running_two(ctx):
    return await asyncio.gather(ctx.run("slow", _later(6)), ctx.run("quick", echo.call(7)))


async def running_and_waiting(ctx):
    return await asyncio.gather(ctx.run("child", _later(8)), ctx.wait("price", str))


async def _race(ctx, signal):
    nap = asyncio.ensure_future(ctx.sleep("nap", 600))
    answer = asyncio.ensure_future(ctx.wait("answer", str, signal=signal))
    done, (loser,) = await asyncio.wait([nap, answer], return_when=asyncio.FIRST_COMPLETED)
    loser.cancel()
    return answer.result() if answer in done else "too late"


async def racing(ctx):
    return await _race(ctx, "never")


async def raced(ctx):
    return [await _race(ctx, "early"), await ctx.wait("price", str)]


FLOWS = {
    sleeping: ["stored", "new"],
    sleeping_until: "rested",
    waiting: "9.50",
    waiting_again: ["early", "9.50"],
    timing_out: "timed out",
    timed_out: ["timed out", "9.50"],
    backing_off: "mended",
    out_of_tries: 51,
    caught_and_sleeping: 51,
    caught_and_gathering: [51, 1],
    caught_and_failing: [51, "mended"],
    gathering_again: ["stored", 1, 2, 3, 4],
    running: 5,
    running_two: [6, 7],
    running_and_waiting: [8, "9.50"],
    racing: "too late",
    raced: ["early", "9.50"],
}
"""Each flow's result. It is sent the signal `early` before the upgrade, and `price` after it."""

STEPS_LEFT = ["backing_off: charge", "caught_and_failing: ship", "sleeping: after"]
"""The only steps that may run after the upgrade."""


@tasks.task(context=True, backoff=Constant(600))
async def flow(ctx: Context, name: str) -> object:
    return await globals()[name](ctx)


class Ending(NamedTuple):
    state: str
    result: object = None


def calls():
    """By name, each with how it must end. They are enqueued together."""
    named = {}

    def add(name, call, result=None, state="completed"):
        named[name] = call.using(metadata={"name": name}), Ending(state, result)
        return named[name][0]

    for function, result in FLOWS.items():
        add(function.__name__, flow.call(function.__name__), result)
    first = add("dependency", _later("first"), "first")
    add("dependant", echo.using(after=first).call("second"), "second")
    doomed = add("doomed", hopeless.using(queue="later").call(), state="discarded")
    add("let down", echo.using(after=doomed).call(), state="cancelled")
    add("expiring", _later("stale").using(expires=60), state="cancelled")
    add("delayed", _later("due").using(delay=600, expires=86400), "due")
    add("first in group", _later("a").using(group="g", timeout=60), "a")
    add("second in group", _later("b").using(group="g"), "b")
    add("parent", _later("p").using(timeout=60).with_children([_later("c")]), "p")
    for number, tenant in enumerate(["big", "big", "small"]):
        add(f"fair {number}", _later(tenant).using(fair_key=tenant), tenant)
    return named


SCHEDULED = Call("echo", {"value": "tick"}, expires=86400)
