"""A backfill enqueues a job for each past tick in a range."""

from datetime import UTC, date, datetime, timedelta

import pytest

from queue_runtime import Context, InvalidInput, NotFound, Unique
from queue_runtime.testing import harness

NOW = datetime(2026, 11, 3, 12, 20, tzinfo=UTC)


@pytest.fixture
async def t(db):
    async with harness(db.runtime(), db.url, now=NOW) as t:
        yield t


@pytest.fixture
def report(t):
    @t.runtime.task(context=True, expires=60)
    async def report(ctx: Context) -> str:
        await ctx.sleep("replay", 1)
        return f"{ctx.job.tick:%d %H:%M}"

    return report


async def results(t, handles):
    for _ in range(2):
        await t.drain()
        await t.advance(1)
    return [await handle.result(0) for handle in handles]


async def test_dates_are_whole_days_in_the_schedules_zone(t, report):
    schedules = t.runtime.schedules
    before = await schedules.put("night", report.call(), cron="30 23 * * *", tz="America/New_York")
    handles = await schedules.backfill("night", date(2026, 10, 31), date(2026, 11, 9))
    assert await results(t, handles) == ["01 03:30", "02 04:30", "03 04:30"]
    assert await schedules.list() == [before]


async def test_an_interval_keeps_its_phase_and_both_ends_count(t, report):
    await t.runtime.schedules.put("hourly", report.call(), every=3600)
    start, end = NOW - timedelta(minutes=150), NOW - timedelta(hours=1)
    backfill = t.runtime.schedules.backfill
    assert await results(t, await backfill("hourly", start, end)) == ["03 10:20", "03 11:20"]
    assert len(await backfill("hourly", end, end)) == 1
    assert await backfill("hourly", start, start) == []


async def test_a_unique_call_is_refused_or_else_runs_in_turn(t, report):
    await t.runtime.schedules.put("daily", report.using(unique=Unique()).call(), cron="@daily")
    days = date(2026, 11, 1), date(2026, 11, 2)
    with pytest.raises(InvalidInput, match="ignore_unique"):
        await t.runtime.schedules.backfill("daily", *days)
    first, second = await t.runtime.schedules.backfill("daily", *days, ignore_unique=True)
    await t.drain()
    assert (await t.runtime.jobs.explain(second.id)).blocked_by == first.id


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        (date(2026, 11, 2), date(2026, 11, 1), "must not be later"),
        (NOW.replace(tzinfo=None), NOW, "start"),
        ("2026-11-01", NOW, "start"),
        (date(2020, 1, 1), NOW, "more than 10,000"),
    ],
)
async def test_a_bad_range_enqueues_nothing(t, report, start, end, cause):
    await t.runtime.schedules.put("often", report.call(), every=60)
    with pytest.raises(InvalidInput, match=cause):
        await t.runtime.schedules.backfill("often", start, end)
    with pytest.raises(NotFound):
        await t.runtime.schedules.backfill("unknown", NOW, NOW)
    assert await t.enqueued() == []
