"""An application with a job in every state and feature, before an upgrade and after it."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

from queue_runtime import Call, ConcurrencyLimit, Constant, Context, RateLimit, Tasks, Unique

THEN = datetime(2026, 1, 5, 12, tzinfo=UTC)
"""When the data was stored."""


class World:
    """Before the upgrade, handlers fail or hang. `ran` names those that got through."""

    def __init__(self, *, upgraded):
        self.upgraded = upgraded
        self.ran = []
        self.dumped = asyncio.Event()

    async def visit(self, name):
        while not (self.upgraded or self.dumped.is_set()):
            with suppress(asyncio.CancelledError):
                await self.dumped.wait()
        self.ran.append(name)
        return name


def tasks():
    tasks = Tasks()
    exports = ConcurrencyLimit("exports", 5, by="tenant")

    @tasks.task
    async def add(a: int, b: int) -> int:
        return a + b

    @tasks.task(context=True, backoff=Constant(600))
    async def flaky(ctx: Context) -> str:
        if not ctx.deps.upgraded:
            raise ValueError("it's broken;\nfor now")
        return "mended"

    @tasks.task(context=True, backoff=Constant(0))
    async def slow(ctx: Context, name: str) -> str:
        return await ctx.deps.visit(name)

    @tasks.task(context=True, limits=[exports])
    async def export(ctx: Context, tenant: str, name: str) -> str:
        return await ctx.deps.visit(name)

    @tasks.task(limits=[RateLimit("mail", 1, per=600)])
    async def mail() -> str:
        return "sent"

    @tasks.task(unique=Unique(period=86400))
    async def charge(amount: Decimal, at: datetime, items: dict[str, float]) -> str:
        return f"{amount} at {at:%H:%M}"

    @tasks.task(context=True)
    async def stepwise(ctx: Context) -> str:
        first = await ctx.step("first", lambda: "new" if ctx.deps.upgraded else "stored")
        await ctx.progress(1, 2)
        await ctx.deps.visit("stepwise")
        return first

    @tasks.task(context=True)
    async def total(ctx: Context) -> list[int]:
        return [child.value for child in await ctx.children()]

    @tasks.task(context=True)
    async def spread(ctx: Context) -> list[int]:
        return [child.value for child in await ctx.gather("parts", _parts())]

    @tasks.batch(size=10, queue="later")
    async def sizes(items: list[bytes]) -> list[int]:
        return [len(items)] * len(items)

    tasks.schedule("declared", add.call(40, 2), cron="30 13 * * *", tz="Europe/Berlin")
    return tasks


def _parts():
    return [Call("add", {"a": 1, "b": 1}), Call("add", {"a": 2, "b": 2}, queue="later")]


class Stored(NamedTuple):
    """A job: its state in the stored data, and how it must end."""

    call: Call
    was: str
    ends: str = "completed"
    result: object = None


def _add(**options):
    return Call("add", {"a": 2, "b": 3}, **options)


def _slow(name, **options):
    return Call("slow", {"name": name}, **options)


_DEBOUNCED = Unique(key="index", replace=True, max_delay=60)
_COOLING = Unique(key="feed", cooldown=86400)
_CHARGE = {"amount": Decimal("9.50"), "at": THEN, "items": {"é": 1.0, "a": 0.5}}
LABELS = {"tags": ["a", "b'c"], "metadata": {"user": {"id": 7}}, "headers": {"trace": "t"}}

JOBS = {
    "completed": Stored(_add(**LABELS), "completed", result=5),
    "available": Stored(_add(queue="later", priority=3), "available", result=5),
    "in a paused queue": Stored(_add(queue="held"), "available", result=5),
    "scheduled": Stored(_add(delay=600), "scheduled", result=5),
    "paused": Stored(_add(paused=True), "pending", result=5),
    "cancelled": Stored(_add(delay=600), "cancelled", "cancelled"),
    "retryable": Stored(Call("flaky"), "retryable", result="mended"),
    "cooling down": Stored(
        Call("flaky", max_attempts=1, unique=_COOLING), "discarded", "discarded"
    ),
    "in its period": Stored(Call("charge", _CHARGE), "completed", result="9.50 at 12:00"),
    "asked to stop": Stored(_slow("never"), "running", "cancelled"),
    "between steps": Stored(Call("stepwise"), "running", result="stored"),
    "first in group": Stored(_slow("first", group="g"), "running", result="first"),
    "second in group": Stored(_slow("second", group="g"), "pending", result="second"),
    "debounced": Stored(_slow("old", unique=_DEBOUNCED), "running", "cancelled"),
    "follow-up": Stored(_slow("new", unique=_DEBOUNCED), "pending", result="new"),
    "in a slot": Stored(Call("export", {"tenant": "t", "name": "a"}), "running", result="a"),
    "behind a slot": Stored(Call("export", {"tenant": "t", "name": "b"}), "pending", result="b"),
    "took a token": Stored(Call("mail"), "completed", result="sent"),
    "needs a token": Stored(Call("mail"), "pending", result="sent"),
    "parent": Stored(Call("total").with_children(_parts()), "pending", result=[2, 4]),
    "gathering": Stored(Call("spread"), "pending", result=[2, 4]),
    "in a batch": Stored(Call("sizes", {"items": b"\0\xff"}), "available", result=2),
    "also in a batch": Stored(Call("sizes", {"items": b""}), "available", result=2),
}


def named(name):
    """The job's call, with its name in the metadata."""
    call = JOBS[name].call
    return call.using(metadata={**call.metadata, "name": name})
