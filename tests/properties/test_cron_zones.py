"""Around every kind of clock change, ticks are those of someone who watches the clock all day.

The suite tries a seeded sample. `--hypothesis-profile long` tries every change of every zone.
"""

import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo, available_timezones

import pytest

from queue_runtime.model.timetable import TICKS_AT_ONCE, Timetable
from queue_runtime.values import SECOND

MINUTE = timedelta(minutes=1)
DAY = 1440
"""Moments are counted in minutes since 1970 here."""

AWKWARD = (
    ("Pacific/Chatham", 2026),  # at a quarter to three
    ("Australia/Lord_Howe", 2026),  # by half an hour
    ("Antarctica/Troll", 2026),  # by two hours
    ("America/Havana", 2026),  # to midnight
    ("America/Santiago", 2026),  # back into the day before
    ("America/St_Johns", 2010),  # at a minute past midnight
    ("Europe/Dublin", 2026),  # its winter is the exception
    ("Pacific/Apia", 2011),  # by a whole day
)


def wall(zone, minute):
    return datetime.fromtimestamp(minute * 60, zone).replace(tzinfo=None)


def offset(zone, minute):
    return datetime.fromtimestamp(minute * 60, zone).utcoffset()


def clock_changes(name, year):
    """The first minute after each change."""
    zone, start = ZoneInfo(name), int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) // 60
    for low, high in pairwise(range(start, start + 367 * DAY, 3 * DAY)):
        if offset(zone, low) != offset(zone, high):
            while high - low > 1:
                middle = (low + high) // 2
                same = offset(zone, middle) == offset(zone, low)
                low, high = (middle, high) if same else (low, middle)
            yield high


def distinct_changes(years):
    """Zones that change at the same moment, from and to the same offsets, count once."""
    found = {}
    for name in sorted(available_timezones()):
        zone = ZoneInfo(name)
        for year in years:
            for at in clock_changes(name, year):
                found.setdefault((at, offset(zone, at - 1), offset(zone, at)), (name, at))
    return list(found.values())


def minute_and_hour_fields():
    minutes = {"0": [0], "45": [45], "0,30": [0, 30], "10-50/20": [10, 30, 50]}
    minutes |= {"*/15": range(0, 60, 15), "*/7": range(0, 60, 7), "*": range(60)}
    hours = {f"{hour}": [hour] for hour in (0, 1, 2, 3, 4, 23)}
    hours |= {"1-3": [1, 2, 3], "23-1": [23, 0, 1], "0-23": range(24), "*": range(24)}
    hours |= {"*/2": range(0, 24, 2), "*/3": range(0, 24, 3)}
    return [(minute, hour) for minute in minutes.items() for hour in hours.items()]


def watched(shown, matches, fixed):
    """The documented rules, applied to each minute and what the clock shows in it."""
    ticks, latest = [], shown[0][1]
    for minute, time in shown[1:]:
        if not fixed:
            ticks += [minute] * matches(time)
            continue
        newly_passed = []
        while latest < time:
            latest += MINUTE
            newly_passed.append(latest)
        ticks += [minute] * any(map(matches, newly_passed))
    return ticks


def check(name, change, fields, chance):
    zone = ZoneInfo(name)
    shown = [(minute, wall(zone, minute)) for minute in range(change - DAY, change + DAY + 60)]
    for (minute_text, minutes), (hour_text, hours) in fields:
        day = chance.choice([None, None, wall(zone, change - 1).day, wall(zone, change).day])
        cron = f"{minute_text} {hour_text} {day or '*'} * *"

        def matches(time, minutes=minutes, hours=hours, day=day):
            return time.minute in minutes and time.hour in hours and day in (None, time.day)

        fixed = "*" not in (minute_text[0], hour_text[0])
        expected = [minute * 60 * SECOND for minute in watched(shown, matches, fixed)]
        every, latest = (Timetable.checked(cron, None, name, rule) for rule in ("all", "once"))

        # From each tick near the change, and from moments between them.
        near = [tick for tick in expected if abs(tick / SECOND / 60 - change) <= 150]
        others = [change, *chance.sample(range(change - 150, change + 150), 10)]
        starts = [minute * 60 * SECOND - early for minute in others for early in (0, 1)]
        for now in (shown[0][0] * 60 * SECOND, *near, *starts):
            found = every.first_after(now)
            upcoming = next((tick for tick in expected if tick > now), None)
            assert found == upcoming if upcoming else found > shown[-1][0] * 60 * SECOND, (
                f"{cron} in {name}, after {wall(zone, now / SECOND / 60)}"
            )
        for now in chance.sample(starts, 3):
            if passed := [tick for tick in expected if tick <= now]:
                assert every.due(passed[0], now)[0] == passed[:TICKS_AT_ONCE], (cron, name, now)
                assert latest.due(passed[0], now)[0] == passed[-1:], (cron, name, now)


@pytest.mark.timeout(1800)
def test_ticks_follow_the_documented_rules_through_the_clock_changes_of_every_zone(pytestconfig):
    chance = random.Random(0)
    changes = [(name, at) for name, year in AWKWARD for at in clock_changes(name, year)]
    fields = minute_and_hour_fields()
    full = pytestconfig.getoption("--hypothesis-profile") == "long"
    changes += distinct_changes(range(2025, 2029) if full else [2026])
    assert len(changes) > 50
    for name, change in changes:
        check(name, change, fields if full else chance.sample(fields, 2), chance)
