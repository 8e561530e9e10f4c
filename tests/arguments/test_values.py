"""What may be put in a signature, and how it arrives."""

import dataclasses
import enum
import json
import subprocess
import sys
import threading
from collections import OrderedDict, deque
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Network, ip_interface
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from annotated_types import Gt, Len, Predicate
from pydantic import AfterValidator, BaseModel, Field, HttpUrl, PositiveInt
from typing_extensions import TypeAliasType

from queue_runtime import Call, InvalidInput, JobFailed, Runtime, Unique
from queue_runtime.arguments.keys import canonical

T = TypeVar("T")
UserId = NewType("UserId", int)
Ids = TypeAliasType("Ids", list[PositiveInt])
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))


class Slug(str):
    def __str__(self):
        return "not its value"


class Cents(int): ...


class Level(enum.IntEnum):
    LOW = 1


class Ok(BaseModel):
    receipt: str


class Declined(BaseModel):
    reason: str


class AlsoOk(BaseModel):
    receipt: str


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Page(BaseModel, Generic[T]):
    items: list[T]


class Patch(BaseModel, extra="forbid"):
    name: str | None = None
    age: int | None = None
    id: UUID = Field(default_factory=uuid4)


class Price(BaseModel):
    amount: int

    @pydantic.field_validator("amount")
    @classmethod
    def in_cents(cls, amount):
        return amount * 100


@dataclasses.dataclass
class Doubled:
    amount: int

    def __post_init__(self):
        self.amount *= 2


@pydantic.dataclasses.dataclass
class Stock:
    count: int = Field(gt=0)
    shelf: str = Field(default="a")


@dataclasses.dataclass
class Line:
    count: PositiveInt


@dataclasses.dataclass
class Upload:
    data: bytes
    source: HttpUrl | None = None


class Mirror(msgspec.Struct, rename="camel"):
    home_page: HttpUrl
    last_patch: Patch | None = None


class Point(NamedTuple):
    x: PositiveInt


class Movie(TypedDict):
    year: PositiveInt


@dataclasses.dataclass
class Oid:
    text: str


class Loose(BaseModel):
    anything: Any = None
    hidden: int = Field(0, exclude=True)
    _note: str = ""
    _lock: Any = pydantic.PrivateAttr(default_factory=threading.Lock)


def noted():
    model = Loose()
    model._note = "kept in memory"
    return model


URL = HttpUrl("https://example.com/a")
ACCEPTED = [
    (Path, Path("/srv/a b")),
    (dict[Path, int], {Path("a"): 1}),
    (IPv4Address, IPv4Address("10.0.0.1")),
    (IPv6Network | None, IPv6Network("2001:db8::/32")),
    (pydantic.IPvAnyInterface, ip_interface("10.0.0.1/8")),
    (HttpUrl, URL),
    (list[pydantic.AnyUrl], [pydantic.AnyUrl("s3://bucket/key")]),
    (Slug, Slug("a")),
    (Cents, Cents(5)),
    (UserId, UserId(5)),
    (Ok | Declined, Declined(reason="no")),
    (list[Ok | Declined | None], [Ok(receipt="r"), None, Declined(reason="no")]),
    (Annotated[Cat | Dog, Field(discriminator="kind")], Dog()),
    (Cat | Dog, Dog()),
    (Line | Upload, Upload(b"\xff")),
    (Page[Ok], Page[Ok](items=[Ok(receipt="r")])),
    (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1])),
    (PositiveInt | None, None),
    (PositiveInt | str, "many"),
    (Annotated[str, AfterValidator(str.lower)], "lower already"),
    (
        Annotated[
            Oid | Fraction,
            pydantic.PlainValidator(lambda v: Oid(v) if isinstance(v, str) else v),
            pydantic.PlainSerializer(lambda v: v.text),
        ],
        Oid("5f"),
    ),
    (pydantic.AwareDatetime, datetime(2026, 1, 1, tzinfo=UTC)),
    (pydantic.JsonValue, {"a": [1, None]}),
    (Stock, Stock(count=1)),
    (Upload, Upload(b"\xff", URL)),
    (Mirror, Mirror(URL)),
    (Ids, [1, 2]),
    (Pair[Decimal], (Decimal("1.10"), Decimal(2))),
    (deque[int], deque([1])),
    (OrderedDict[str, int], OrderedDict(b=1, a=2)),
    (ZoneInfo, ZoneInfo("Europe/Oslo")),
    (Fraction, Fraction(1, 3)),
    (Literal[True], True),
]


def echo_of(runtime, annotation, name="echo", **options):
    async def echo(value: annotation) -> annotation:
        return value

    return runtime.task(name=name, **options)(echo)


def through_a_step(runtime, annotation, name):
    async def echo(ctx, value: annotation) -> annotation:
        async def step() -> annotation:
            return value

        return await ctx.step("step", step)

    return runtime.task(name=name, context=True)(echo)


async def test_what_web_handlers_take_works_as_an_argument_a_step_and_a_result(runtime):
    handles = [
        await through_a_step(runtime, annotation, f"echo{number}").enqueue(value)
        for number, (annotation, value) in enumerate(ACCEPTED)
    ]
    await runtime.work(until_idle=True)
    for handle, (_, value) in zip(handles, ACCEPTED, strict=True):
        back = await handle.result()
        assert (back, type(back)) == (value, type(value))


async def test_a_value_may_be_given_in_a_form_that_its_annotation_converts(runtime):
    cases = [
        (str, Slug("a"), "a"),
        (int, Cents(5), 5),
        (int, Level.LOW, 1),
        (Path, "a/b", Path("a/b")),
        (HttpUrl, "https://example.com/a", URL),
        (Price, {"amount": 5}, Price(amount=5)),
        (Doubled, {"amount": 5}, Doubled(5)),
        (Ok | Declined, {"reason": "no"}, Declined(reason="no")),
        (Stock, {"count": 1}, Stock(count=1)),
        (dict[UUID, int], {str(UUID(int=1)): 1}, {UUID(int=1): 1}),
        (dict, Cat(), {"kind": "cat"}),
    ]
    seen = {}

    def task_for(number, annotation):
        async def take(value: annotation):
            seen[number] = value

        return runtime.task(name=f"take{number}")(take)

    for number, (annotation, sent, _) in enumerate(cases):
        await task_for(number, annotation).enqueue(sent)
    await runtime.work(until_idle=True)
    assert seen == {number: arrives for number, (*_, arrives) in enumerate(cases)}


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (Price, Price(amount=5), r"`\$.value.amount` would arrive with another value"),
        (list[Price | Ok], [Price(amount=5)], r"value\[0\].amount"),
        (dict[str, Doubled], {"a": Doubled(1)}, r"value.a.amount"),
        (Loose, Loose(anything=(1, 2)), r"tuple would come back as a list - at `\$.value.anything"),
        (Loose, {"anything": [Decimal(1)]}, "value.anything` would arrive as plain JSON"),
        (Loose, Loose(hidden=1), "value.hidden"),
        (Loose, noted(), "value._note"),
        (Loose, Loose(anything=float("nan")), "no nan - in `anything`"),
        (Ok | AlsoOk, AlsoOk(receipt="r"), "AlsoOk would come back as a Ok"),
        (str | UUID, str(UUID(int=1)), "str would come back as a UUID"),
        (Any, Path("a"), "Path would arrive as plain JSON"),
        (Any, {1: "a", "1": "b"}, "missing on arrival"),
        (float, 2**53 + 1, "another value"),
        (Movie, {"year": 1, "title": "a"}, "value.title` would be missing"),
        (pydantic.SecretStr, "hunter2", "SecretStr has no JSON form"),
        (IPv4Address, "10.0.0", r"Expected 4 octets.*\$.value"),
        (HttpUrl, "ftp://example.com", r"URL scheme.*\$.value"),
        (Annotated[str, AfterValidator(str.lower)], "A", r"would change the value.*\$.value"),
        (list[pydantic.constr(strip_whitespace=True)], [" a"], r"would change.*value\[0\]"),
        (PositiveInt, -1, r"greater than 0 - at `\$.value`"),
        (PositiveInt | None, -1, "greater than 0"),
        (PositiveInt | str, -1, "greater than 0"),
        (Annotated[int, Gt(5)], 5, "greater than 5"),
        (Annotated[list[int], Len(1, 2)], [], "at least 1 item"),
        (Annotated[str, Predicate(str.islower)], "A", "islower"),
        (Annotated[str, Field(pattern="^a")], "b", "pattern"),
        (Annotated[int, msgspec.Meta(gt=0)], 0, ">= 1"),
        (Ids, [1, -1], r"value\[1\]"),
        (dict[str, PositiveInt], {"a": 0}, "value.a"),
        (tuple[str, PositiveInt], ("a", 0), r"value\[1\]"),
        (list[Line], [Line(0)], r"value\[0\].count"),
        (Point, Point(0), "value.x"),
        (Movie, {"year": 0}, "value.year"),
        (Stock, {"count": 0}, "value.count"),
        (pydantic.AwareDatetime, datetime.min, "timezone"),  # noqa: DTZ901
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_value_that_would_change_or_that_breaks_a_constraint_is_refused(annotation, value, cause):
    with pytest.raises(InvalidInput, match=cause):
        echo_of(Runtime(), annotation).call(value)


def test_a_call_by_name_refuses_a_model_that_its_own_class_would_change():
    with pytest.raises(InvalidInput, match="amount"):
        Call("charge", {"price": Price(amount=5)})


def test_a_models_own_lock_and_a_repeated_hour_are_not_changes():
    class Meeting(BaseModel):
        at: datetime

    at = datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Oslo"))
    assert echo_of(Runtime(), Loose).call(Loose()).args == {"value": {"anything": None}}
    assert echo_of(Runtime(), Meeting).call(Meeting(at=at)).args == {
        "value": {"at": "2026-10-25T02:30:00+01:00"}
    }


async def test_fields_that_were_not_set_arrive_with_their_values_and_still_not_set(runtime):
    patch = Patch(name="a", age=None)
    one, nested = through_a_step(runtime, Patch, "one"), echo_of(runtime, dict[int, Mirror])
    handles = [
        await one.enqueue(patch),
        await runtime.enqueue(Call("one", {"value": patch})),
        *await runtime.enqueue_many([one.call(patch), one.call(patch)]),
    ]
    deep = await nested.enqueue({1: Mirror(URL, patch)})
    await runtime.work(until_idle=True)
    for back in [await h.result() for h in handles] + [(await deep.result())[1].last_patch]:
        assert back == patch
        assert back.model_dump(exclude_unset=True) == {"name": "a", "age": None}


async def test_a_field_as_a_default_gives_the_default_and_the_constraints(runtime):
    @runtime.task
    async def page(size: int = Field(gt=0), at: int = Field(1), seen: list = Field([])):  # noqa: B008
        return [size, at, seen]

    with pytest.raises(InvalidInput, match=r"greater than 0 - at `\$.size`"):
        page.call(0)
    with pytest.raises(InvalidInput, match="missing required field `size`"):
        page.call()
    handle = await page.enqueue(20)
    await runtime.work(until_idle=True)
    assert await handle.result() == [20, 1, []]


async def test_a_worker_checks_the_constraints_of_a_job_that_another_service_sent(db, runtime):
    async with db.runtime() as other:
        sent = await other.enqueue(Call("echo", {"value": -1}))
    echo = echo_of(runtime, PositiveInt)
    await runtime.work(until_idle=True)
    with pytest.raises(JobFailed, match="greater than 0"):
        await echo.handle(sent.id).result()


async def test_new_types_make_unique_keys(runtime):
    echo = echo_of(runtime, tuple[Path, HttpUrl, str], unique=Unique())
    first = await echo.enqueue((Path("a"), URL, Slug("s")))
    assert (await echo.enqueue(("a", str(URL), "s"))).id == first.id
    assert (await echo.enqueue((Path("b"), URL, "s"))).id != first.id


async def test_json_and_keys_are_those_of_the_first_release(runtime):
    class Backup(BaseModel):
        parts: list[tuple[Path, Decimal]]
        note: str | None = None

    backup = Backup(parts=[(Path("a"), Decimal("1.50"))])
    written = {"parts": [["a", "1.50"]], "note": None}
    assert echo_of(runtime, Backup, "backup").call(backup).args == {"value": written}
    assert json.loads(canonical(backup)) == written

    upload = echo_of(runtime, Upload)
    handle = await runtime.enqueue(Call("echo", {"value": {"data": "/w==", "source": None}}))
    await runtime.work(until_idle=True)
    assert await upload.handle(handle.id).result() == Upload(b"\xff")


def test_types_of_the_standard_library_do_not_import_pydantic():
    script = """
import pathlib, sys, queue_runtime
@queue_runtime.Runtime().task
def copy(path: pathlib.Path, times: list[int]) -> str: ...
copy.call(pathlib.Path("a"), [1])
assert "pydantic" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
