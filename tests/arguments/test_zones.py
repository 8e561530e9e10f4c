"""A time arrives in its zone, so that arithmetic across a change of the clocks is right."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta, timezone
from typing import Annotated, Any, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from pydantic import AwareDatetime, BaseModel, RootModel

from queue_runtime import Call, Context, InvalidInput, Unique
from queue_runtime.arguments.payloads import Codec

BERLIN, LAGOS, LONDON = map(ZoneInfo, ("Europe/Berlin", "Africa/Lagos", "Europe/London"))
EVE = datetime(2027, 3, 27, 9, tzinfo=BERLIN)
TIMES = [
    EVE,
    datetime(2027, 1, 5, 9, tzinfo=LONDON),  # written as UTC
    datetime(2026, 10, 25, 2, 30, tzinfo=BERLIN),
    datetime(2026, 10, 25, 2, 30, fold=1, tzinfo=BERLIN),
    datetime(2027, 3, 28, 2, 30, tzinfo=BERLIN),  # the clocks skip it
]


@dataclass(frozen=True)
class Slot:
    at: datetime
    data: bytes = b"\xff"


class Struct(msgspec.Struct, rename="upper"):
    at: datetime


class Pair(NamedTuple):
    n: int
    at: datetime


class Meeting(BaseModel, frozen=True, populate_by_name=True):
    at: datetime = pydantic.Field(alias="when")
    title: str = ""


class Diary(BaseModel):
    meetings: dict[int, tuple[Meeting, ...]]
    slot: Slot | None = None


PLACES = [
    (datetime, lambda at: at, lambda v: v),
    (Any, lambda at: {"a": [1, at]}, lambda v: v["a"][1]),
    (datetime | None, lambda at: at, lambda v: v),
    (AwareDatetime, lambda at: at, lambda v: v),
    (int | Meeting | Slot, lambda at: Meeting(at=at), lambda v: v.at),
    (list[datetime], lambda at: [at, at], lambda v: v[1]),
    (Iterable[datetime], lambda at: [at], lambda v: v[0]),
    (set[datetime], lambda at: {at}, min),
    (set[AwareDatetime], lambda at: {at}, min),
    (dict[datetime, int], lambda at: {at: 1}, min),
    (dict[str, AwareDatetime], lambda at: {"a": at}, lambda v: v["a"]),
    (Slot, Slot, lambda v: v.at),
    (Struct, Struct, lambda v: v.at),
    (Pair, lambda at: Pair(1, at), lambda v: v.at),
    (Meeting, lambda at: Meeting(at=at), lambda v: v.at),
    (Meeting, lambda at: {"when": at}, lambda v: v.at),
    (RootModel[list[datetime]], lambda at: RootModel[list[datetime]]([at]), lambda v: v.root[0]),
    (Diary, lambda at: Diary(meetings={1: (Meeting(at=at),)}), lambda v: v.meetings[1][0].at),
    (Diary, lambda at: {"meetings": {}, "slot": {"at": at}}, lambda v: v.slot.at),
]


def through(annotation, value):
    codec = Codec(annotation, "a value")
    return codec.decode(codec.encode(value))


@pytest.mark.parametrize(("annotation", "wrap", "unwrap"), PLACES)
def test_a_zone_is_kept_in_any_place(annotation, wrap, unwrap):
    for at in TIMES:
        assert repr(unwrap(through(annotation, wrap(at)))) == repr(at)


def test_times_that_are_written_alike_keep_their_own_zones():
    times = [EVE, EVE.astimezone(LAGOS), EVE.astimezone(timezone(timedelta(hours=1)))]
    assert repr(through(list[datetime], times)) == repr(times)


@pytest.mark.parametrize("annotation", [time, Any, time | Meeting | Slot])
def test_a_time_of_day_keeps_its_zone(annotation):
    assert through(annotation, time(9, tzinfo=BERLIN)).tzinfo is BERLIN


def test_what_an_annotation_makes_of_a_time_stands():
    class InUtc(BaseModel):
        at: Annotated[datetime, pydantic.AfterValidator(lambda at: at.astimezone(UTC))]

    class Stamped(BaseModel):
        at: Annotated[datetime, pydantic.PlainSerializer(datetime.timestamp)]

    assert through(InUtc, {"at": TIMES[1]}).at.tzinfo is UTC
    assert through(Stamped, Stamped(at=EVE)).at == EVE
    assert through(str, EVE) == "2027-03-27T09:00:00+01:00"


def test_a_zone_that_the_host_lacks_is_named():
    codec = Codec(datetime, "a value")
    with pytest.raises(InvalidInput, match="time zone 'Europe/Atlantis'"):
        codec.decode(codec.encode(EVE).replace("Berlin", "Atlantis"))


async def test_a_flow_adds_a_day_across_the_change_and_its_key_ignores_the_zone(t):
    def next_day(at: datetime) -> datetime:
        return at + timedelta(days=1)

    @t.runtime.task(context=True, unique=Unique())
    async def remind(ctx: Context, at: datetime) -> list[datetime]:
        stored = await ctx.step("day", next_day, at - timedelta(days=1))
        return [next_day(each) for each in (at, stored, await ctx.wait("moved", datetime))]

    handle = await remind.enqueue(EVE)
    await t.drain()
    assert (await remind.enqueue(EVE.astimezone(UTC))).id == handle.id
    assert (await t.runtime.enqueue(Call("remind", {"at": EVE}))).id == handle.id
    assert (await handle.job()).args == {"at": "2027-03-27T09:00:00+01:00"}
    await remind.by_key(at=EVE).signal("moved", EVE)
    await t.drain()
    assert {(str(at), at.tzinfo) for at in await handle.result(0)} == {
        ("2027-03-28 09:00:00+02:00", BERLIN)
    }
