"""Ticks agree with a search of the calendar, and none is doubled or lost when the clocks change."""

from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from itertools import pairwise, product
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from queue_runtime import InvalidInput
from queue_runtime.model.timetable import Timetable
from queue_runtime.values import SECOND, moment, timestamp

pytestmark = pytest.mark.filterwarnings("ignore:cron=")

HOUR = 3600 * SECOND
CLOCK_CHANGES = (
    ("Europe/Berlin", date(2027, 3, 28)),
    ("Europe/Berlin", date(2027, 10, 31)),
    ("America/New_York", date(2027, 3, 14)),
    ("America/New_York", date(2027, 11, 7)),
    ("Australia/Lord_Howe", date(2027, 4, 4)),  # by half an hour
    ("Australia/Lord_Howe", date(2027, 10, 3)),
    ("America/Havana", date(2027, 3, 14)),  # at midnight
    ("America/Havana", date(2027, 11, 7)),
)


@st.composite
def fields(draw, low, high, highest_named=None):
    """A field's text, and the values that it stands for."""
    first, last = sorted(draw(st.tuples(*[st.integers(low, highest_named or high)] * 2)))
    step = draw(st.integers(2, (high - low + 1) // 2))
    return draw(
        st.sampled_from(
            [
                ("*", range(low, high + 1)),
                (f"{first}", [first]),
                (f"{first},{last}", [first, last]),
                (f"{first}-{last}", range(first, last + 1)),
                (f"*/{step}", range(low, high + 1, step)),
            ]
        )
    )


def midnight(day, zone):
    return timestamp(datetime.combine(day, time(), ZoneInfo(zone)), "midnight")


def ticks(timetable, start, end):
    found = []
    while (start := timetable.first_after(start)) <= end:
        found.append(start)
    return found


@given(
    st.tuples(fields(0, 59), fields(0, 23), fields(1, 31, 28), fields(1, 12), fields(0, 6)),
    st.sampled_from(("UTC", "Asia/Kathmandu", "Pacific/Kiritimati")),
    st.integers(1_700_000_000 * SECOND, 2_000_000_000 * SECOND),
)
def test_the_next_tick_is_the_first_minute_that_matches(parts, zone, now):
    texts, (minutes, hours, days, months, weekdays) = zip(*parts, strict=True)
    # As in cron, a day of the month and a day of the week are alternatives if both are given.
    combine = all if "*" in (texts[2][0], texts[4][0]) else any
    start = moment(now).astimezone(ZoneInfo(zone))
    expected = next(
        at
        for day in (start.date() + timedelta(n) for n in range(366 * 30))
        if day.month in months and combine((day.day in days, day.isoweekday() % 7 in weekdays))
        for hour, minute in product(hours, minutes)
        if (at := datetime.combine(day, time(hour, minute), start.tzinfo)) > start
    )
    timetable = Timetable.checked(" ".join(texts), None, zone, "once")
    assert moment(timetable.first_after(now)) == expected.astimezone(UTC)


@given(st.sampled_from(CLOCK_CHANGES), st.integers(0, 3), st.sampled_from((0, 15, 30, 59)))
def test_a_daily_schedule_ticks_once_on_the_day_the_clocks_change(change, hour, minute):
    zone, day = change
    timetable = Timetable.checked(f"{minute} {hour} * * *", None, zone, "once")
    days = [day + timedelta(n) for n in (-1, 0, 1)]
    found = ticks(timetable, midnight(days[0], zone) - 1, midnight(day + timedelta(2), zone) - 1)
    assert [moment(tick).astimezone(ZoneInfo(zone)).date() for tick in found] == days


@given(st.sampled_from(CLOCK_CHANGES), st.sampled_from((5, 15, 30)))
def test_a_frequent_schedule_keeps_its_pace_when_the_clocks_change(change, minutes):
    zone, day = change
    start = midnight(day, zone) - 3 * HOUR
    found = ticks(
        Timetable.checked(f"*/{minutes} * * * *", None, zone, "once"), start, start + 9 * HOUR
    )
    assert {later - earlier for earlier, later in pairwise(found)} == {minutes * 60 * SECOND}


@given(
    st.sampled_from(CLOCK_CHANGES),
    st.sampled_from(("30 2 * * *", "0 0,1,2,3 * * *", "*/20 * * * *", "30 * * * *", 1000)),
    st.lists(st.integers(1, 180) | st.integers(1, 3000), min_size=1, max_size=8),
)
def test_the_ticks_do_not_depend_on_when_the_leader_looks(change, when, minutes_between_looks):
    zone, day = change
    cron, every = (when, None) if isinstance(when, str) else (None, when)
    timetable, once = (Timetable.checked(cron, every, zone, missed) for missed in ("all", "once"))
    now = last = midnight(day, zone) - HOUR
    next_at = timetable.first_after(now)
    for minutes in minutes_between_looks:
        now += minutes * 60 * SECOND
        if passed := ticks(timetable, last, now):
            assert next_at == passed[0]
            assert once.due(next_at, now)[0] == passed[-1:]
            fired = []
            while next_at <= now:
                some, next_at = timetable.due(next_at, now)
                fired += some
            assert fired == passed
            last = passed[-1]
        assert next_at > now


@given(
    st.lists(st.text("0123789*/,-#LW?@monJAN²٣", min_size=1, max_size=4), min_size=1, max_size=2),
    st.data(),
)
def test_any_text_is_either_a_schedule_or_clearly_refused(odd, data):
    parts = data.draw(st.permutations([*odd, *["*"] * (5 - len(odd))]))
    with suppress(InvalidInput):
        now = midnight(date(2027, 1, 1), "UTC")
        assert Timetable.checked(" ".join(parts), None, "UTC", "once").first_after(now) > now
