"""When schedules tick, above all around changes of the clocks."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from queue_runtime import Call, InvalidInput, Runtime
from queue_runtime.model.timetable import TICKS_AT_ONCE, Timetable
from queue_runtime.values import SECOND, moment, timestamp

NEW_YORK = "America/New_York"


def at(text):
    return timestamp(datetime.fromisoformat(text), "a time")


def timetable(cron=None, tz="UTC", missed="once", every=None):
    return Timetable.checked(cron, every, tz, missed)


def ticks(cron, start, count, tz="UTC"):
    table, now, found = timetable(cron, tz), at(start), []
    for _ in range(count):
        now = table.first_after(now)
        found.append(moment(now).astimezone(ZoneInfo(tz)).isoformat(timespec="minutes"))
    return found


def test_a_time_that_the_clocks_skip_fires_once_after_the_gap():
    assert ticks("30 2 * * *", "2026-03-07T12:00Z", 2, NEW_YORK) == [
        "2026-03-08T03:00-04:00",
        "2026-03-09T02:30-04:00",
    ]


def test_several_times_in_the_gap_are_one_tick():
    assert ticks("0,30 2,3 * * *", "2026-03-07T12:00Z", 3, NEW_YORK) == [
        "2026-03-08T03:00-04:00",
        "2026-03-08T03:30-04:00",
        "2026-03-09T02:00-04:00",
    ]


def test_a_time_that_the_clocks_repeat_fires_the_first_time():
    assert ticks("30 1 * * *", "2026-10-31T12:00Z", 2, NEW_YORK) == [
        "2026-11-01T01:30-04:00",
        "2026-11-02T01:30-05:00",
    ]


def test_starting_inside_the_repeated_hour_gives_no_time_in_the_past():
    assert ticks("30 1 * * *", "2026-11-01T01:10-05:00", 1, NEW_YORK) == ["2026-11-02T01:30-05:00"]


def test_a_wildcard_hour_follows_real_time_through_both_changes():
    assert ticks("30 * * * *", "2026-11-01T01:00-04:00", 3, NEW_YORK) == [
        "2026-11-01T01:30-04:00",
        "2026-11-01T01:30-05:00",
        "2026-11-01T02:30-05:00",
    ]
    assert ticks("30 * * * *", "2026-03-08T01:00-05:00", 2, NEW_YORK) == [
        "2026-03-08T01:30-05:00",
        "2026-03-08T03:30-04:00",
    ]


def test_a_wildcard_minute_in_the_gap_does_not_fire_that_day():
    assert ticks("*/30 2 * * *", "2026-03-07T12:00Z", 1, NEW_YORK) == ["2026-03-09T02:00-04:00"]


@pytest.mark.parametrize(
    ("cron", "days"),
    [
        ("0 0 * * 0", ["2026-01-04", "2026-01-11"]),
        ("0 0 * * 7", ["2026-01-04", "2026-01-11"]),
        ("0 0 * * sun", ["2026-01-04", "2026-01-11"]),
        ("0 0 13 * 5", ["2026-01-02", "2026-01-09", "2026-01-13", "2026-01-16"]),
        ("0 0 L * *", ["2026-01-31", "2026-02-28"]),
        ("0 0 * * 1#2", ["2026-01-12", "2026-02-09"]),
        ("0 0 29 2 *", ["2028-02-29", "2032-02-29"]),
        ("@daily", ["2026-01-02", "2026-01-03"]),
        (" @Midnight ", ["2026-01-02"]),
        ("@weekly", ["2026-01-04"]),
        ("@monthly", ["2026-02-01"]),
        ("@yearly", ["2027-01-01"]),
        ("@annually", ["2027-01-01"]),
    ],
)
def test_the_days_that_an_expression_names(cron, days):
    assert ticks(cron, "2026-01-01T00:00Z", len(days)) == [f"{day}T00:00+00:00" for day in days]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("0 0 * * sat-sun", "0 0 * * 6,0"),
        ("0 0 * * MON-SUN", "0 0 * * *"),
        ("0 0 * * 6-0", "0 0 * * 6-7"),
        ("0 0 * * 7-2", "0 0 * * 0-2"),
        ("0 0 * * wed,fri-mon", "0 0 * * 0,1,3,5,6"),
        ("0 0 * * fri-tue/2", "0 0 * * 0,2,5"),
        ("0 22-2 * * *", "0 0,1,2,22,23 * * *"),
        ("50-10/5 0 * * *", "0,5,10,50,55 0 * * *"),
        ("0 0 30-2 * *", "0 0 1,2,30,31 * *"),
        ("0 0 1 nov-feb *", "0 0 1 1,2,11,12 *"),
        ("0 0 * Sept,January Saturday-Sunday", "0 0 * 1,9 0,6"),
        ("0 0 * * tues, thurs", "0 0 * * 2,4"),
        ("0 0 ? * mon", "0 0 * * 1"),
    ],
)
def test_an_expression_as_people_type_it_ticks_like_the_clean_one(typed, clean):
    assert ticks(typed, "2026-01-01T00:00Z", 40) == ticks(clean, "2026-01-01T00:00Z", 40)


@pytest.mark.parametrize(
    ("cron", "does"),
    [
        ("*/90 * * * *", "every 90 minutes.* would fire every hour, at minute 0"),
        ("5-59/90 * * * *", "every 90 minutes.* would fire every hour, at minute 5"),
        ("*/45 * * * *", "every 45 minutes.* would fire every hour, at minute 0 and 45"),
        ("0 */36 * * *", "every 36 hours.* would fire every day, at hour 0"),
        ("0 0 */45 * *", "every 45 days.* would fire every month, at day 1"),
        ("0 0 1 */18 *", "every 18 months.* would fire every year, at month 1"),
        ("0 0 * * mon/14", "every 14 days.* would fire every week, at day 1"),
    ],
)
def test_a_step_that_cannot_be_kept_is_refused_with_what_it_would_do(cron, does):
    with pytest.raises(InvalidInput, match=rf"{does}\. .* use every="):
        Runtime().schedule("s", Call("tick"), cron=cron)


@pytest.mark.parametrize(
    "cron", ["*/30 */12 */2 */6 *", "*/60 */24 * */12 */7", "*/7 1-23/22 * * *"]
)
def test_an_ordinary_step_is_accepted(cron):
    assert timetable(cron).cron == cron


def test_clocks_that_change_off_the_hour_do_not_stall_the_search():
    assert ticks("0 */2 * * *", "2026-04-05T01:00+13:45", 2, "Pacific/Chatham") == [
        "2026-04-05T02:00+13:45",
        "2026-04-05T04:00+12:45",
    ]


def test_hourly_is_on_the_hour_of_its_zone():
    assert ticks("@hourly", "2026-01-01T00:00Z", 1, "Asia/Kolkata") == ["2026-01-01T06:00+05:30"]


@pytest.mark.parametrize(
    ("missed", "late", "fired"),
    [
        ("once", 0, [0]),
        ("once", 350, [300]),
        ("all", 350, [0, 100, 200, 300]),
        ("skip", 0, [0]),
        ("skip", 351, []),
        ("skip", 310, [300]),
    ],
)
def test_missed_decides_which_ticks_are_made_up_for(missed, late, fired):
    due, upcoming = timetable(every=100, missed=missed).due(0, late * SECOND)
    assert [tick / SECOND for tick in due] == fired
    assert upcoming == (late // 100 + 1) * 100 * SECOND


def test_skip_allows_a_tick_to_be_a_minute_late_at_most():
    table, tick = timetable("@daily", missed="skip"), at("2026-01-01T00:00Z")
    assert table.due(tick, tick + 60 * SECOND)[0] == [tick]
    assert table.due(tick, tick + 61 * SECOND)[0] == []


@pytest.mark.parametrize("when", [{"cron": "* * * * *"}, {"every": 60}])
def test_a_century_of_missed_ticks_is_worked_out_a_little_at_a_time(when):
    since, now = at("2026-01-01T00:00Z"), at("2126-01-01T00:00Z")
    due, upcoming = timetable(**when, missed="all").due(since, now)
    assert [*due, upcoming] == [since + minute * 60 * SECOND for minute in range(101)]
    assert timetable(**when).due(since, now) == ([now], now + 60 * SECOND)


@pytest.mark.parametrize(
    "cron", ["30 2 * * *", "30 1 * * *", "0,30 1-3 * * *", "15 * * * *", "*/20 2 * * *"]
)
@pytest.mark.parametrize(
    ("tz", "change"),
    [
        (NEW_YORK, "2026-03-08T07:00Z"),
        (NEW_YORK, "2026-11-01T06:00Z"),
        ("Australia/Lord_Howe", "2026-10-03T15:30Z"),
    ],
)
def test_catching_up_across_a_change_gives_the_ticks_that_would_have_fired(cron, tz, change):
    table = timetable(cron, tz, "all")
    on_time = [table.first_after(at(change) - 5 * 86400 * SECOND)]
    while on_time[-1] < at(change) + 2 * 86400 * SECOND:
        on_time.append(table.first_after(on_time[-1]))
    for minutes in (-1, 0, 10, 40, 70, 1500):
        now = at(change) + minutes * 60 * SECOND
        passed = [tick for tick in on_time if tick <= now]
        recent = passed[-TICKS_AT_ONCE:]
        assert table.due(recent[0], now) == (recent, on_time[len(passed)])
        assert timetable(cron, tz).due(on_time[0], now)[0] == passed[-1:]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "either cron= or every="),
        ({"cron": "@daily", "every": 5}, "either cron= or every="),
        ({"cron": "61 * * * *"}, "not valid: Bad minute"),
        ({"cron": "*/0 * * * *"}, "not valid"),
        ({"cron": "² * * * *"}, "not valid"),
        ({"cron": "0 0 30 2 *"}, "not valid"),
        ({"cron": "0 0 */30 2 1#5"}, "never fires"),
        ({"cron": "*/30 2 * 3 0#2", "tz": NEW_YORK}, "never fires in America/New_York"),
        ({"cron": "0 0 28-3/2 * *"}, "Bad day-of-month"),
        ({"cron": "0 0 * * mondax"}, "Bad day-of-week"),
        ({"cron": "? * * * *"}, "Bad minute"),
        ({"cron": f"*/{'9' * 5000} * * * *"}, "not valid"),
        ({"cron": "* * * * * *"}, "for seconds use every="),
        ({"cron": "@reboot"}, "five fields"),
        ({"cron": 5}, "five fields"),
        ({"cron": "@daily", "tz": "Mars/Olympus"}, "no time zone"),
        ({"cron": "@daily", "tz": "Europe"}, "no time zone"),
        ({"cron": "@daily", "tz": ""}, "no time zone"),
        ({"cron": "@daily", "missed": "some"}, "missed must be"),
        ({"every": 0}, "longer than 0"),
        ({"every": "5s"}, "seconds or a timedelta"),
    ],
)
def test_a_bad_timetable_is_refused_with_its_cause(given, message):
    with pytest.raises(InvalidInput, match=message):
        timetable(**given)


def test_zones_and_intervals_may_be_objects():
    assert timetable("@daily", ZoneInfo(NEW_YORK)) == timetable("@daily", NEW_YORK)
    assert timetable(every=timedelta(minutes=1), tz=UTC) == timetable(every=60)


@pytest.mark.filterwarnings("ignore:cron=")
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.text("0123579*/-,#LW²a", min_size=1, max_size=5), st.integers(0, 4))
def test_any_field_is_either_refused_or_ticks(field, position):
    fields = ["0", "0", "*", "*", "*"]
    fields[position] = field
    try:
        table = timetable(" ".join(fields))
    except InvalidInput:
        return
    assert table.first_after(at("2026-01-01T00:00Z")) > at("2026-01-01T00:00Z")
