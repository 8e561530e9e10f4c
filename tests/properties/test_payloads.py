"""A value reaches the handler, and comes back from it, exactly as it was given, or is refused."""

import enum
import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_runtime import Call, InvalidInput
from tests.support.waiting import soon

texts = st.text(st.characters(codec="utf-8") | st.sampled_from("\0\n\\\"'%_:?${}"), max_size=12)
floats = st.floats(allow_nan=False, allow_infinity=False)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | floats | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
zones = st.integers(-23 * 60, 23 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes)))
moments = st.datetimes(datetime(2, 1, 2, tzinfo=UTC).replace(tzinfo=None), timezones=zones)
decimals = st.decimals(allow_nan=False, allow_infinity=False)
fewer = settings(max_examples=settings().max_examples // 4)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Line(msgspec.Struct):
    id: UUID
    price: Decimal
    scan: bytes


class Customer(pydantic.BaseModel):
    name: str
    since: date
    score: float | None


@dataclass
class Basket:
    lines: list[Line]
    customer: Customer
    at: datetime
    wait: timedelta
    colours: frozenset[Colour]
    stock: dict[int, tuple[str, float]]


baskets = st.builds(
    Basket,
    st.lists(st.builds(Line, st.uuids(), decimals, st.binary(max_size=8)), max_size=2),
    st.builds(Customer, name=texts, since=st.dates(), score=st.none() | floats),
    moments,
    st.timedeltas(),
    st.frozensets(st.sampled_from(Colour)),
    st.dictionaries(st.integers(), st.tuples(texts, floats), max_size=2),
)


def exact(value):
    """Unlike ==, this tells 1 from 1.0 and from True, and 0.0 from -0.0."""
    return repr(value)


async def test_arguments_and_results_come_back_as_they_went_in(runtime, examples):
    @runtime.task
    async def echo(value: Any) -> Any:
        return value

    async def check(value):
        job = await echo.enqueue(value)
        assert exact(await soon(job.result())) == exact(value)
        assert exact((await job.job()).args) == exact({"value": value})

    async with runtime.worker(poll_interval=0.05):
        await examples(check, fewer, json_values)


async def test_annotated_types_come_back_as_those_types(runtime, examples):
    @runtime.task
    async def echo(basket: Basket) -> Basket:
        return basket

    async def check(basket):
        back = await soon((await echo.enqueue(basket)).result())
        assert back == basket
        assert back.at.utcoffset() == basket.at.utcoffset()
        assert exact(back.lines) == exact(basket.lines)

    async with runtime.worker(poll_interval=0.05):
        await examples(check, fewer, baskets)


async def test_tags_and_metadata_are_kept_and_match_exactly(runtime, examples):
    tags = st.lists(texts.filter(lambda tag: tag and "\0" not in tag), max_size=3, unique=True)
    metadata = st.dictionaries(texts, st.none() | st.integers() | texts, max_size=3)

    async def check(ours, theirs, our_data, their_data):
        calls = [
            Call("a", tags=ours, metadata=our_data),
            Call("a", tags=theirs, metadata=their_data),
        ]
        ids = [handle.id for handle in await runtime.enqueue_many(calls)]
        jobs = await runtime.jobs.list(ids=ids)
        assert [(job.tags, job.metadata) for job in jobs] == [
            (ours, our_data),
            (theirs, their_data),
        ]
        for tag in ours:
            found = await runtime.jobs.count(ids=ids, tags_any=[tag])
            assert found == 1 + (tag in theirs)
        for key, value in our_data.items():
            found = await runtime.jobs.count(ids=ids, metadata={key: value})
            assert found == 1 + ((key, value) in their_data.items())

    await examples(check, fewer, tags, tags, metadata, metadata)


@given(
    st.sampled_from((math.nan, math.inf, -math.inf, "\ud800", object(), 1j)),
    st.lists(st.sampled_from(("list", "dict", "tuple")), max_size=5),
    json_values,
)
def test_a_value_that_json_would_change_is_refused_however_deep_it_lies(bad, wrappers, beside):
    for wrapper in wrappers:
        bad = {"list": [beside, bad], "tuple": (bad, beside), "dict": {"a": beside, "b": bad}}[
            wrapper
        ]
    with pytest.raises(InvalidInput, match="arguments of 'kind'"):
        Call("kind", {"value": bad})


scalars = st.one_of(
    st.integers() | texts | decimals | st.uuids() | st.binary(max_size=4),
    st.dates() | moments | st.times() | st.timedeltas(),
)
hashables = st.recursive(scalars, lambda inner: st.tuples(inner) | st.frozensets(inner, max_size=2))
unannotated = st.recursive(
    scalars | st.none() | st.booleans() | st.sets(hashables, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.integers(0, 9) | st.dates() | st.text("ab$"), inner, max_size=3)
    ),
    max_leaves=6,
)


async def test_values_that_json_lacks_come_back_equal_with_no_annotation(runtime, examples):
    @runtime.task
    async def echo(value):
        return value

    async def check(value):
        assert await soon((await echo.enqueue(value)).result()) == value

    async with runtime.worker(poll_interval=0.05):
        await examples(check, fewer, unannotated)
