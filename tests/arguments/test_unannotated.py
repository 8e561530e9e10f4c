"""A value that no annotation describes arrives equal, or is refused."""

import dataclasses
import enum
import json
from collections import deque
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, TypedDict
from uuid import UUID

import msgspec
import pydantic
import pytest

from queue_runtime import Call, Discard, InvalidInput, JobFailed, Unique

PRICE = Decimal("1.10")
VALUES = [
    PRICE,
    UUID(int=7),
    date(2026, 1, 2),
    datetime(2026, 1, 2, 3, 4, 5, 6, UTC),
    time(3, 4),
    timedelta(days=1, microseconds=1),
    b"\xff\0",
    bytearray(b"a"),
    {3},
    set(),
    frozenset({(1, ("a", PRICE))}),
    {7: 3},
    {1.5: "a", "b": PRICE, date(2026, 1, 2): {UUID(int=1): [PRICE, "1.10", None]}},
    [PRICE, PRICE],
    {"$types": "decimal", "$value": PRICE, "text": r',"\u0024types":"uuid"}'},
]


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class Event:
    at: date
    detail: Any


class Renamed(msgspec.Struct, rename="camel", tag=True):
    more_detail: Any


class Other(msgspec.Struct, rename="camel", tag=True):
    more_detail: Decimal


class Packed(msgspec.Struct, array_like=True, tag=True):
    price: Decimal
    detail: object


class Pair(NamedTuple):
    price: Decimal
    detail: Any


class Line(TypedDict):
    price: Decimal
    detail: Any


@dataclasses.dataclass
class Feed:
    items: Iterable


class Model(pydantic.BaseModel):
    name: str = ""


def echo_of(runtime, annotation=Any, name="echo", **options):
    async def echo(value: annotation) -> annotation:
        return value

    return runtime.task(name=name, **options)(echo)


async def test_values_keep_their_types_as_arguments_steps_signals_and_results(db, t):
    @t.runtime.task(context=True)
    async def flow(ctx, value, *rest, **named):
        stepped = await ctx.step("step", lambda: value)
        return [value, *rest, named["named"], stepped, await ctx.wait("signal")]

    async with db.runtime() as stranger:
        arguments = {"value": VALUES, "rest": [VALUES], "named": {"named": VALUES}}
        jobs = [await stranger.enqueue(Call("flow", arguments))]
        jobs += [await flow.enqueue(value, value, named=value) for value in VALUES]
        await t.drain()
        for job, value in zip(jobs, [VALUES, *VALUES], strict=True):
            await job.signal("signal", value)
        await t.drain()
        for job, value in zip(jobs, [VALUES, *VALUES], strict=True):
            assert repr(await job.result()) == repr([value] * 5)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_so_does_each_part_that_an_annotation_leaves_open(db, t):
    cases = [
        (dict, {7: PRICE}),
        (dict[str, Any], {"a": PRICE, "b": PRICE}),
        (dict[Any, Decimal], {7: PRICE}),
        (dict[int, object], {7: PRICE}),
        (list | dict | None, {7: [PRICE]}),
        (list | dict | None, [{7: PRICE}]),
        (list[int] | dict[str, Any], {"1": PRICE}),
        (set, {(1, PRICE)}),
        (tuple[Decimal, Any], (PRICE, PRICE)),
        (Iterable, [PRICE]),
        (Feed, Feed([PRICE])),
        (Event, Event(date(2026, 1, 2), {date(2026, 1, 2)})),
        (tuple[Renamed, Packed], (Renamed(PRICE), Packed(PRICE, PRICE))),
        (list[Renamed | Other], [Renamed(PRICE), Other(PRICE)]),
        (Pair, Pair(PRICE, PRICE)),
        (Line, {"price": PRICE, "detail": PRICE}),
        (tuple[Model, bytes, Any], (Model(), b"\xff", b"\xff")),
    ]
    async with db.runtime() as stranger:
        for number, (annotation, value) in enumerate(cases):
            echo = echo_of(t.runtime, annotation, f"echo{number}")
            ids = [
                (await echo.enqueue(value)).id,
                (await stranger.enqueue(Call(echo.name, {"value": value}))).id,
            ]
            await t.drain()
            assert [repr(await echo.handle(id).result()) for id in ids] == [repr(value)] * 2


@pytest.mark.parametrize(
    "value", [Colour.RED, Path("a"), Event(date.min, 1), Model(), deque([1]), {Colour.RED: 1}]
)
async def test_anything_else_that_would_change_is_refused(t, value):
    echo, cause = echo_of(t.runtime, dict[str, Any]), r"would arrive as plain JSON.*\$.value.a"
    with pytest.raises(InvalidInput, match=cause):
        echo.call({"a": value})
    with pytest.raises(InvalidInput, match=cause):
        await t.runtime.enqueue(Call("echo", {"value": {"a": value}}))


async def test_so_is_such_a_result_of_a_lambda_step(runtime):
    @runtime.task(context=True, max_attempts=1)
    async def flow(ctx):
        await ctx.step("step", lambda: Colour.RED)

    job = await flow.enqueue()
    await runtime.work(until_idle=True)
    with pytest.raises(JobFailed, match="a Colour would arrive as plain JSON"):
        await job.result()


async def test_the_receivers_annotation_decides_for_a_call_by_name(db, t):
    @t.runtime.task
    async def take(id: str, event: dict, price: float):
        return [id, event, price]

    arguments = {"id": UUID(int=1), "event": Renamed(1), "price": 1.5}
    job = await db.runtime().enqueue(Call("take", arguments))
    await t.drain()
    assert await job.result() == [str(UUID(int=1)), {"type": "Renamed", "moreDetail": 1}, 1.5]


async def test_display_search_and_keys_go_by_plain_json(db, t):
    echo = echo_of(t.runtime, unique=Unique())
    value = {"price": PRICE, "stock": {7: 3}, "sizes": {8, 0, 16}}
    plain = {"price": "1.10", "stock": {"7": 3}, "sizes": [0, 8, 16]}
    job = await echo.enqueue(value)
    for same in (value | {"sizes": {16, 0, 8}}, plain):  # `plain` is what releases have stored
        assert (await echo.enqueue(same)).id == job.id
    assert (await echo.enqueue(value | {"price": PRICE + 1})).id != job.id
    await t.drain()

    shown = await job.job()
    assert (shown.args, shown.result) == ({"value": plain}, plain)
    ((stored,),) = db.sql(f"SELECT args FROM queue_runtime_jobs WHERE id = {job.id}")
    assert json.loads(stored)["value"]["price"] == "1.10"
    count = t.runtime.jobs.count
    for wanted in (value, plain):
        assert await count(args={f"value.{name}": item for name, item in wanted.items()}) == 1
    assert (await count(search="1.10"), await count(search="decimal")) == (1, 0)


async def test_an_edit_as_plain_json_keeps_the_types_that_still_fit(t):
    @t.runtime.task
    async def take(price, stock, day, ready):
        if not ready:
            raise Discard("not yet")
        return [price, stock, day]

    job = await take.enqueue(PRICE, {7: 3}, date(2026, 1, 2), False)
    await t.drain()
    edited = (await job.job()).args | {"price": "2.50", "day": "soon", "ready": True}
    await t.runtime.jobs.retry(job.id, edited)
    await t.drain()
    assert await job.result() == [Decimal("2.50"), {7: 3}, "soon"]
