"""Everyday forms of a value are taken, and an error about one does not give it away."""

import dataclasses
import enum
import itertools
import traceback
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest
from django.utils.functional import lazystr

from queue_runtime import Call, InvalidInput, JobFailed, Runtime
from tests.arguments.test_values import URL, Cat, Dog, echo_of


async def test_an_iterable_arrives_as_a_list(t):
    cases = [
        (Iterable[int], [1, 2], [1, 2]),
        (Iterable[int], (n for n in (1, 2)), [1, 2]),
        (Iterable[int] | None, range(1, 3), [1, 2]),
        (Sequence[str], {"a": 1}.keys(), ["a"]),
        (dict[str, Iterable[pydantic.HttpUrl]], {"a": (URL,)}, {"a": [URL]}),
    ]
    jobs = [
        await echo_of(t.runtime, annotation, f"echo{number}").enqueue(sent)
        for number, (annotation, sent, _) in enumerate(cases)
    ]
    await t.drain()
    assert [await job.result() for job in jobs] == [arrives for *_, arrives in cases]


@pytest.mark.parametrize(
    ("value", "cause"),
    [(itertools.count(), "1,000,000 items"), ("12", "Expected `array`"), (iter("a"), "`int`")],
)
def test_an_iterable_that_does_not_fit_is_refused(value, cause):
    with pytest.raises(InvalidInput, match=cause):
        echo_of(Runtime(), Iterable[int]).call(value)


async def test_djangos_lazy_strings_arrive_as_text(t):
    @t.runtime.task
    async def greet(subject: str, extra):
        return [subject, extra, lazystr("c")]

    job = await greet.using(metadata={"m": lazystr("d")}).enqueue(lazystr("a"), [lazystr("b")])
    await t.drain()
    assert (await job.result(), (await job.job()).metadata) == (["a", ["b"], "c"], {"m": "d"})


async def test_an_id_may_be_text(t):
    echo = echo_of(t.runtime, int)
    *_, last = await t.runtime.enqueue_many(echo.call(n) for n in range(12))
    id = str(last.id)
    later = await echo.using(after=id).enqueue(0)
    assert (await t.runtime.jobs.explain(str(later.id))).blocked_by == last.id
    await t.drain()
    assert (echo.handle(id).id, await echo.handle(id).result()) == (last.id, 11)
    assert await t.runtime.jobs.count(ids=[id]) == 1
    for bad in ("", "1.0", "1_2", "\N{SUPERSCRIPT TWO}", "9" * 19, "9" * 5000):
        with pytest.raises(InvalidInput, match="a job's id"):
            echo.handle(bad)


SECRET = "078-05-1120"


def check(value):
    raise ValueError(f"{value} is not known, nor is {value[:6]!r}")


class Country(enum.Enum):
    NORWAY = "no"


class Person(pydantic.BaseModel, extra="forbid"):
    number: int = 0
    checked: Annotated[str, pydantic.AfterValidator(check)] = ""
    scores: dict[str, int] = {}


@dataclasses.dataclass
class Citizen:
    number: str

    def __post_init__(self):
        check(self.number)


class Tagged(msgspec.Struct, tag=True, forbid_unknown_fields=True): ...


WRONG = [
    (Person, {"number": SECRET}, r"valid integer.*\$.value.number"),
    (Person, {"checked": SECRET}, r"is not known.*\$.value.checked"),
    (Person, {"scores": {SECRET: "x"}}, r"\$.value.scores"),
    (Person, {SECRET: 1}, "Extra inputs"),
    (list[Person], [{"number": SECRET}], r"\$.value\[0\].number"),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": SECRET}, "tag"),
    (Annotated[str, pydantic.AfterValidator(check)], SECRET, "is not known"),
    (dict[str, pydantic.PositiveInt], {SECRET: 0}, "greater than 0"),
    (Citizen, {"number": SECRET}, r"is not known.*\$.value"),
    (Country, SECRET, r"Invalid enum value - at `\$.value`"),
    (dict[Country, int], {SECRET: 1}, "Invalid enum value"),
    (Literal[1], 78051120, "Invalid enum value"),
    (Tagged, {"type": SECRET}, "Invalid value"),
    (Tagged, {"type": "Tagged", SECRET: 1}, "unknown field"),
    (IPv4Address, SECRET, "Expected 4 octets"),
]


@pytest.mark.parametrize(("annotation", "value", "cause"), WRONG)
def test_a_refusal_names_the_cause_and_the_place_but_not_the_value(annotation, value, cause):
    with pytest.raises(InvalidInput, match=cause) as caught:
        echo_of(Runtime(), annotation).call(value)
    said = "".join(traceback.format_exception(caught.value))
    assert "078-05" not in said and "78051120" not in said
    assert caught.value.__context__ is None


async def test_nor_does_a_worker_store_or_log_it(db, runtime, caplog):
    async with db.runtime() as stranger:
        calls = [Call(f"echo{n}", {"value": value}) for n, (_, value, _) in enumerate(WRONG)]
        jobs = await stranger.enqueue_many(calls)
        for number, (annotation, *_) in enumerate(WRONG):
            echo_of(runtime, annotation, f"echo{number}")
        await runtime.work(until_idle=True)
        for job, (*_, cause) in zip(jobs, WRONG, strict=True):
            with pytest.raises(JobFailed, match=cause) as caught:
                await job.result()
            assert "078-05" not in repr(caught.value.job.errors)
    assert "echo0" in caplog.text and "078-05" not in caplog.text
